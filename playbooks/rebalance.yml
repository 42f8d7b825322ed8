# yaml-language-server: $schema=schema.json
# remedis play playbooks/rebalance.yml --limit CLUSTER --check
- name: Rebalance a cluster
  hosts: all
  vars:
    by: keys
  tasks:
    - name: Even out the {{ by }}
      rebalance:
        by: "{{ by }}"
      register: rebalanced

    - name: See how it is afterwards
      doctor:
      when: rebalanced is changed and not ansible_check_mode
