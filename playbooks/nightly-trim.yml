# yaml-language-server: $schema=schema.json
# remedis play playbooks/nightly-trim.yml --check
# remedis schedule playbooks/nightly-trim.yml --install
- name: Nightly trim
  hosts: all
  schedule: "30 3 * * *"
  vars:
    keep: 10000
    finished_campaigns: []
  tasks:
    - name: Keep the top of each leaderboard, and enforce the inventory's redis_retention
      prune:
        rules: "{{ redis_retention | default([], true) + (leaderboards if keep > 0 else []) }}"
      vars:
        leaderboards:
          - trim: {match: "rank:daily:*", keep_highest: "{{ keep }}"}
      tags: [leaderboards, retention]

    - name: Archive and drop the coupons of {{ item }}
      delete:
        key: "promo:activity:{{ item }}:coupons"
        archive: "coupons-{{ item }}.ndjson"
      loop: "{{ finished_campaigns }}"
      tags: [campaigns]
