- name: List the installed models
  ansible.builtin.command: "{{ cli }} model list --json"
  changed_when: false
  register: old_models
- name: Create a directory for the model
  ansible.builtin.tempfile: {state: directory, path: /var/tmp}
  changed_when: false
  register: upload
- name: Update
  block:
    - name: Copy the model
      ansible.builtin.copy: {src: "{{ model }}/", dest: "{{ upload.path }}/", mode: "0600"}
      changed_when: false
    - name: Install the model
      ansible.builtin.command: "{{ cli }} model install {{ upload.path }} --json"
      register: installation
      changed_when: >-
        installation.rc == 0
        and (installation.stdout | from_json).digest not in old_models.stdout_lines | first | default('')
    - name: Wait until the reader is ready with it
      ansible.builtin.command: "{{ cli }} status --config /etc/raspireader-pad/config.toml --json"
      changed_when: false
      register: status
      until: status.rc == 0 and (status.stdout | from_json).model == (installation.stdout | from_json).digest
      retries: "{{ ready_retries | default(15) }}"
      delay: 2
  rescue:
    - name: List the models again
      ansible.builtin.command: "{{ cli }} model list --json"
      changed_when: false
      register: new_models
    - name: Roll back, if a model was replaced
      ansible.builtin.command: "{{ cli }} model rollback"
      changed_when: true
      when: old_models.stdout != '' and new_models.stdout_lines[0] != old_models.stdout_lines[0]
    - name: Stop the run
      ansible.builtin.fail:
        msg: >-
          The update stopped at {{ inventory_hostname }}:
          {{ ansible_failed_result.stderr | default('') or ansible_failed_result.stdout | default('')
             or ansible_failed_result.msg }}
  always:
    - name: Remove the copy
      ansible.builtin.file: {path: "{{ upload.path }}", state: absent}
      changed_when: false
