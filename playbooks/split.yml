# yaml-language-server: $schema=schema.json
# Read docs/split.md first. Each phase has a tag:
#   to copy, for a rolling deploy:           remedis play playbooks/split.yml --limit HOST -e deploy=dual-write
#   in a terminal of its own:                remedis split --limit HOST --key SOURCE --phase follow
#   once every instance writes both forms:   remedis play playbooks/split.yml --limit HOST --tags verify
#   once none reads the big hash any more:   remedis play playbooks/split.yml --limit HOST --tags cutover
#   once the new code has proved itself:     remedis play playbooks/split.yml --limit HOST --tags cleanup
- name: Split the profile cache
  hosts: all
  vars:
    source: user:profile:cache
    deploy: switch
    quiet_for: 10s
  tasks:
    - name: Copy each profile to a hash of its own
      split:
        key: "{{ source }}"
        into: "user:profile:*"
        layout: json
        deploy: "{{ deploy }}"

    - name: Verify that every writer writes both forms
      split:
        key: "{{ source }}"
        phase: verify
        quiet_for: "{{ quiet_for }}"
      tags: [never, verify]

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
