# yaml-language-server: $schema=schema.json
# Read docs/split.md first. Copy with:   remedis play playbooks/split.yml --limit HOST
# Once the new code is deployed:         remedis play playbooks/split.yml --limit HOST --tags cutover
# Once it has proved itself:             remedis play playbooks/split.yml --limit HOST --tags cleanup
- name: Split the profile cache
  hosts: all
  vars:
    source: user:profile:cache
    quiet_for: 10s
  tasks:
    - name: Copy each profile to a hash of its own
      split:
        key: "{{ source }}"
        into: "user:profile:*"
        layout: json

    - name: Verify, and retire the source
      split:
        key: "{{ source }}"
        phase: cutover
        quiet_for: "{{ quiet_for }}"
      tags: [never, cutover]

    - name: Remove the retired source
      split:
        key: "{{ source }}"
        phase: cleanup
      tags: [never, cleanup]
