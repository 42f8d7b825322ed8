# yaml-language-server: $schema=schema.json
# For a cluster. Start an empty server on the new machine for each one on the old, and list it in the inventory with
# redis_replica_of: the primary of its shard. Afterwards, take the old hosts out of the inventory.
# remedis play playbooks/replace-machine.yml --limit CLUSTER -e old=10.0.0.7
# It stops if a primary would lose its last replica. To accept that, add -e allow_no_replica=true.
- name: Replace a machine
  hosts: all
  tasks:
    - name: Find the servers on the old machine
      set_fact:
        leaving: "{{ hostvars.values() | selectattr('ansible_host', 'defined') | selectattr('ansible_host', 'eq', old) | map(attribute='inventory_hostname') | list }}"
      run_once: true

    - name: There are some
      assert:
        that: leaving | length > 0
        fail_msg: "No host has the ansible_host {{ old }}"
      run_once: true

    - name: Join the new servers
      add_node:
      when: inventory_hostname not in leaving
      register: joined

    # A host that fails only drops out of the play, and the others would go on without it.
    - name: Every server that stays is there
      assert:
        that: hostvars.values() | selectattr('joined', 'defined') | selectattr('joined.failed') | list | length == 0
        fail_msg: A server has not joined or does not answer, so the old ones stay
      run_once: true

    # The cluster may have moved a new replica to another primary.
    - name: Plan the removal
      remove_node:
        node: "{{ leaving }}"
      check_mode: true
      when: inventory_hostname not in leaving and not ansible_check_mode
      register: removal

    # A new server that takes over from an old primary without replicas is no worse off than that was.
    - &replicas_stay
      name: No primary loses its last replica
      vars:
        alone: "{{ removal.findings | default([]) | selectattr('code', 'eq', 'no-replica') | map(attribute='subject') | list }}"
        successors: "{{ hostvars.values() | selectattr('redis_replica_of', 'defined') | selectattr('redis_replica_of', 'in', leaving) | map(attribute='inventory_hostname') | list }}"
      assert:
        that: alone | reject('in', successors) | list | length == 0
        fail_msg: "Without the old servers, {{ alone | join(', ') }} has no replica. Add one"
      when: not (ansible_check_mode or allow_no_replica | default(false))

    - name: Hand over, and take the old servers out
      remove_node:
        node: "{{ leaving }}"
      when: inventory_hostname not in leaving
      register: removal

    - *replicas_stay
