//! Which of git's settings a cell gets. A section that is not listed may be another program's, with its token.

use super::config::Setting;
use crate::scan::credentials::{holds_secret, is_secret_name, without_userinfo};

const SECTIONS: &str = "add advice alias am apply attr author blame branch checkout clean clone color column commit \
    commitgraph committer core diff difftool feature fetch filter format fsck gc gpg grep help hook i18n include \
    includeif index init interactive lfs log mailinfo mailmap merge mergetool notes pack pager pretty protocol pull \
    push rebase receive remote repack rerere reset revert safe sequence showbranch sparse splitindex ssh stash status \
    submodule tag tar trailer transfer uploadpack url user versionsort worktree";
/// Of the rest of `http`, most is a login, or a proxy that would replace the cell's own.
const HTTP: &str = "followredirects lowspeedlimit lowspeedtime maxrequests postbuffer sslbackend sslcainfo sslcapath \
    sslcipherlist sslverify sslversion useragent version";

/// The setting as a cell gets it, if it does.
pub fn carried(setting: &Setting) -> Option<Setting> {
    let is_in = |list: &str, word: &str| list.split_whitespace().any(|it| it == word);
    let mut setting = setting.clone();
    let is_wanted = match (&*setting.section, &*setting.name) {
        ("http", name) => is_in(HTTP, name),
        ("maintenance", name) => name != "repo",
        ("core", "askpass" | "fsmonitor" | "gitproxy") | ("remote", "proxy") => false,
        ("url", name) => {
            let base = without_userinfo(&setting.subsection_text());
            let is_ssh =
                base.starts_with("ssh://") || base.split('/').next().is_some_and(|it| it.contains('@'));
            setting.subsection = Some(base.into());
            // The owner's keys stay outside, so a fetch that works through the proxy is not sent to ssh.
            !(name == "insteadof" && is_ssh && setting.text().starts_with("http"))
        }
        (section, _) => is_in(SECTIONS, section),
    };
    if setting.name.ends_with("url") && setting.value.is_some() {
        setting = setting.with(without_userinfo(&setting.text()));
    }
    if setting.section == "filter" && holds_secret(&setting.text()) {
        // Without it, git would commit what it was to encrypt.
        let refusal = "echo 'This filter holds a credential, so it runs only outside the cell.' >&2; false";
        return Some(setting.with(refusal));
    }
    (is_wanted && !is_secret(&setting)).then_some(setting)
}

/// A repository's own setting without what logs in to a server. All else stays, as its filters may need it.
pub fn without_login(setting: &Setting) -> Option<Setting> {
    let strip =
        |bytes: &Vec<u8>| str::from_utf8(bytes).map_or(bytes.clone(), |it| without_userinfo(it).into());
    let (subsection, value) = (setting.subsection.as_ref().map(strip), setting.value.as_ref().map(strip));
    let setting = Setting { subsection, value, ..setting.clone() };
    (!["http", "credential"].contains(&&*setting.section) || !is_secret(&setting)).then_some(setting)
}

/// Whether a config's text could have such a login.
pub fn may_log_in(text: &[u8]) -> bool {
    let text = String::from_utf8_lossy(text).to_ascii_lowercase();
    without_userinfo(&text) != text || text.contains("[http") || text.contains("[credential")
}

/// Whether it is a credential, rather than a way to find one.
pub fn is_secret(setting: &Setting) -> bool {
    let is_named_so = setting.section != "alias" && is_secret_name(&setting.name);
    let is_login = setting.name.ends_with("proxy") && setting.text().contains('@');
    is_named_so
        || is_login
        || ["extraheader", "smtppass"].contains(&&*setting.name)
        || holds_secret(&setting.subsection_text())
        || holds_secret(&setting.text())
}
