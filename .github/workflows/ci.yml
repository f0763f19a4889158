name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    # Debian, because the tests use its PostgreSQL and Chromium packages.
    container: python:3.15-bookworm
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$PWD" && .ci/run
