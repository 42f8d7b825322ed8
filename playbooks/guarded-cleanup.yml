# yaml-language-server: $schema=schema.json
# remedis play playbooks/guarded-cleanup.yml -e 'pattern=promo:2024:*' -e most=5000 --notify URL
- name: Guarded clean-up
  hosts: all
  vars:
    pattern: "tmp:*"
    most: 10000
  tasks:
    - name: The pattern is one glob
      assert:
        that: pattern is string
        fail_msg: >-
          The pattern was read as a list or a number. Give it as JSON, such as -e '{"pattern": "[ab]"}'

    - name: Plan
      delete:
        match: "{{ pattern }}"
      check_mode: true
      register: plan

    - name: Stop if it is more than expected
      assert:
        that: plan.counts['keys'] <= most
        fail_msg: "The limit is {{ most }} keys, and it {{ plan.msg }}"

    - name: Archive and delete
      delete:
        match: "{{ pattern }}"
        max_keys: "{{ most }}"
        archive: "cleanup-{{ now(true, '%Y-%m-%d') }}.ndjson"

    - name: Give the memory back
      reclaim:
