# Installs the software, then updates the model, on one reader at a time. The first failure stops the run.
# Each variable is optional, and is an absolute path on the control machine:
#   bundle            a tar archive of the output of deploy/bundle
#   config_directory  copied to /etc/raspireader-pad: config.toml and public keys
#   model             a model directory
- name: Install the software and its configuration
  hosts: readers
  serial: 1
  become: true
  gather_facts: false
  tasks:
    - name: Install the bundle
      when: bundle is defined
      block:
        - name: Compute the bundle's checksum
          ansible.builtin.stat: {path: "{{ bundle }}", checksum_algorithm: sha256, follow: true}
          delegate_to: localhost
          become: false
          register: bundle_file
          failed_when: not bundle_file.stat.isreg | default(false)
        - name: Find the record of its installation
          ansible.builtin.stat: {path: "/opt/raspireader-pad/current/bundle-{{ bundle_file.stat.checksum }}"}
          register: bundle_record
        - name: Install it if there is none
          ansible.builtin.include_tasks: install.yml
          when: not bundle_record.stat.exists
    - name: Copy the configuration
      ansible.builtin.copy: {src: "{{ config_directory }}/", dest: /etc/raspireader-pad/, mode: "0644"}
      when: config_directory is defined
      notify: Restart the service
  handlers:
    - name: Restart the service
      ansible.builtin.systemd: {name: raspireader-pad, state: restarted}

- name: Update the model
  hosts: readers
  serial: 1
  become: true
  gather_facts: false
  vars:
    cli: /usr/local/bin/raspireader-pad
  tasks:
    - name: Install the model, or roll it back
      ansible.builtin.include_tasks: update_model.yml
      when: model is defined
