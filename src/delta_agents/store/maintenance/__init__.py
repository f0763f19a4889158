"""Operations on a whole store."""
