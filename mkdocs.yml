site_name: Delta Agents
site_description: Teams of LLM agents that cannot overspend, overreach or lose work.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: { warnings: false }
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            show_bases: false
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
            filters: ["!^_"]
nav:
  - index.md
  - tutorial.md
  - scripts.md
  - coming-from.md
  - Agents: [actions.md, toolsets.md, mcp.md, instructions.md, models.md, attachments.md, streaming.md, typing.md]
  - Control: [budgets.md, accounts.md, approvals.md, hooks.md, untrusted-text.md]
  - Conversations: [keys.md, conversations.md, state.md, memory.md]
  - Teams: [delegation.md, handoffs.md, mail.md]
  - Long work: [workflows.md, compensation.md, waiting.md, schedules.md, batches.md]
  - Test and debug: [testing.md, replay.md, finding.md, telemetry.md]
  - Operate: [cli.md, http.md, ag-ui.md, console.md, production.md, providers.md, erasure.md]
  - Reference: [guarantees.md, codes.md, events.md, limits.md, performance.md, architecture.md, api.md]
