//! Debian's own tools, in Debian.

use super::rig::debian;
use super::system::With;
use crate::harness::*;

/// Builds a package that does what many do as root, and a wheel, into `repo/`.
const PACKAGES: &str = r#"set -e; mkdir -p pkg/DEBIAN pkg/usr/bin repo wheel/hi-1.dist-info
printf '%s\n' 'Package: tool' 'Version: 1' 'Architecture: all' 'Maintainer: none' 'Description: a test' > pkg/DEBIAN/control
printf '%s\n' '#!/bin/sh -e' 'groupadd -r tool' 'useradd -r -g tool tool' 'install -d -o tool -g tool -m 2750 /var/lib/tool' \
    'dpkg-statoverride --update --add root tool 6755 /usr/bin/tool' > pkg/DEBIAN/postinst
printf '#!/bin/sh\necho installed\n' > pkg/usr/bin/tool; chmod 755 pkg/DEBIAN/postinst pkg/usr/bin/tool
install -D -m 440 /dev/null pkg/etc/tool.conf; dpkg-deb -b pkg repo/tool.deb >/dev/null
{ cat pkg/DEBIAN/control; echo "Filename: tool.deb"; echo "Size: $(stat -c %s repo/tool.deb)"
  echo "SHA256: $(sha256sum < repo/tool.deb | cut -c-64)"; } > repo/Packages
cd wheel; echo 'print("imported")' > hi.py; touch hi-1.dist-info/RECORD
printf 'Metadata-Version: 2.1\nName: hi\nVersion: 1\n' > hi-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > hi-1.dist-info/WHEEL
python3 -m zipfile -c ../repo/hi-1-py3-none-any.whl *"#;

#[test]
fn apt_dpkg_pip_git_and_secrets_work_as_they_would_for_root() {
    each_user(|sandbox| {
        let Some(name) = debian(sandbox) else { return };
        let (tree, server) = (&sandbox.tree, Server::at("127.0.0.2:0", Some(sandbox.tree.path("repo"))));
        tree.commit_file(".gitignore", "/pkg\n/repo\n/wheel\n");
        tree.git(&["worktree", "add", "-q", "../linked"]);
        let (image, url) = (
            With::new(sandbox, &format!("--image {name} --workdir /app")),
            format!("http://{}", server.address),
        );
        image.sh(PACKAGES).ok();
        let install = format!(
            "set -e; rm -f /etc/apt/sources.list.d/*; echo 'deb [trusted=yes] {url} /' > /etc/apt/sources.list
            apt-get -qq update; apt-get -qq install tool; pip install -q --break-system-packages {url}/hi-1-py3-none-any.whl"
        );
        image.ctl("--history checkpoint bare").ok();
        image.and(&server.allowed()).sh(&install).ok();
        assert_eq!(
            image.sh("tool; python3 -m hi; stat -c %a /usr/bin/tool").ok(),
            "installed\nimported\n755\n"
        );
        for other in ["su tool -s /bin/sh -c id", "runuser -u tool id", "setpriv --reuid tool id"] {
            let ran = image.sh(other);
            assert!(ran.code != Some(0) && ran.stdout.is_empty() && !ran.stderr.is_empty(), "{ran:?}");
        }
        image.ctl("rewind bare").ok();
        image.all_fail(&[], &["test -e /usr/bin/tool", "dpkg -s tool", "python3 -m hi", "id tool"]);

        let work = "set -e; touch new; git add new; git commit -qm new; git remote add o https://example.test/r; git worktree prune";
        sandbox.home.write("work.conf", "[user]\nemail = at@work\n");
        let condition = format!("[includeIf \"gitdir:{}/\"]\npath = work.conf\n", path_str(&sandbox.outside));
        crate::cell::git_settings::configure(sandbox, &condition);
        image.sh(work).ok();
        image.and("-C ../linked").sh("git worktree prune && git commit -q --allow-empty -m linked").ok();
        assert_eq!(
            tree.sh("git log -1 --format='%an %ae %s'; git remote; git -C ../linked log -1 --format=%s"),
            "Owner at@work new\no\nlinked\n"
        );

        let https = Https::start();
        let fetch = format!(
            "import os, urllib.request as u; u.urlopen(u.Request('{}', headers={{'X-Key': os.environ['TOKEN']}})); print(os.environ)",
            https.url()
        );
        let mut execctl = image.and(&format!("--secret TOKEN@{}", https.address)).client();
        execctl.env("TOKEN", "made-up-value").env("SSL_CERT_FILE", Https::ca_in(&sandbox.outside));
        assert!(!execctl.args(["run", "--", "python3", "-c", &fetch]).run().ok().contains("made-up-value"));
        assert_eq!(https.take_header("x-key"), ["made-up-value"]);
    });
}
