- name: Create a directory for the bundle
  ansible.builtin.tempfile: {state: directory, path: /var/tmp}
  register: upload
- name: Install
  block:
    - name: Unpack the bundle
      ansible.builtin.unarchive: {src: "{{ bundle }}", dest: "{{ upload.path }}", extra_opts: [--no-same-owner]}
    - name: Run the installer, which restores the old release if the new one does not start
      ansible.builtin.command:
        argv: "{{ [upload.path + '/deploy/install'] + (['--no-cameras'] if no_cameras | default(false) | bool else []) }}"
      changed_when: true
    - name: Record the installation
      ansible.builtin.file:
        {path: "/opt/raspireader-pad/current/bundle-{{ bundle_file.stat.checksum }}", state: touch, mode: "0644"}
  always:
    - name: Remove the bundle
      ansible.builtin.file: {path: "{{ upload.path }}", state: absent}
