//! Copies of the settings that tell the owner's tools where packages come from.

use std::path::{Path, PathBuf};

use execd_policy::ResolvedPolicy;
use execd_policy::tool_settings::{Format, GO_ENV, IN_HOME, IN_TOOLCHAINS, SettingsFile};
use execd_policy::toolchains::Shows;

use super::filter::Filter;
use super::{Finder, Installed};
use crate::scan::credentials;
use crate::scan::file_tree::Node;

const CARGO_CONFIGS: [&str; 2] = ["config.toml", "config"];

impl Finder<'_> {
    /// Copies those of the home, and gives the CA files that they name.
    pub(super) fn copy_settings(&mut self) -> Vec<PathBuf> {
        let (policy, mut certificates) = (self.reader.policy, Vec::new());
        let variable = |name: &&str| policy.env.get(*name).map(PathBuf::from).filter(|it| it.is_absolute());
        for file in IN_HOME {
            let in_xdg = || Some(variable(&"XDG_CONFIG_HOME")?.join(file.usual.strip_prefix(".config/")?));
            let source = file.variables.iter().find_map(variable).or_else(in_xdg);
            let copy =
                self.filtered(&source.unwrap_or(policy.home.join(file.usual)), file, &mut certificates);
            self.tools.settings.push((file.usual.into(), copy));
        }
        // mise runs nothing in a project until it is trusted. Its list of those names the owner's other projects.
        let trusts = self.exists(&policy.home.join(".local/state/mise/trusted-configs"));
        let root = policy.root.to_str().filter(|_| trusts).map(toml::Value::from);
        let copy = root.map(|root| format!("[settings]\ntrusted_config_paths = [{root}]\n"));
        self.tools.settings.push((".config/mise/conf.d/execd.toml".into(), copy));
        certificates
    }

    /// The policy, with the directories that `go env -w` has moved.
    pub(super) fn with_go_settings(&self) -> ResolvedPolicy {
        let mut policy = self.reader.policy.clone();
        let copy = self.tools.settings.iter().filter(|it| it.0 == *GO_ENV).flat_map(|it| &it.1);
        // A command could name any directory in a file that it can write.
        let is_owners =
            |path: PathBuf| self.reader.resolve(&path).is_some_and(|it| !self.reader.is_writable(&it));
        let xdg = policy.env.get("XDG_CONFIG_HOME").map(|dir| Path::new(dir).join("go/env"));
        if is_owners(policy.env.get("GOENV").map(PathBuf::from).or(xdg).unwrap_or(policy.home.join(GO_ENV))) {
            for (name, value) in copy.flat_map(|it| it.lines()).filter_map(|line| line.split_once('=')) {
                policy.env.entry(name.into()).or_insert(value.into());
            }
        }
        policy
    }

    /// Lays copies of a toolchain's own settings over the real ones.
    pub(super) fn copy_settings_of(
        &mut self,
        found: &mut Installed,
        shows: Shows,
        certificates: &mut Vec<PathBuf>,
    ) {
        let has_rule = |rule: &str| shows.iter().any(|it| it.1.split_whitespace().any(|it| it == rule));
        let mut copies = Vec::new();
        for file in IN_TOOLCHAINS.iter().filter(|it| has_rule(&format!("!{}", it.usual))) {
            let copy = self.filtered(&found.real.join(file.usual), file, certificates);
            found.redacted |= copy.is_some();
            copies.push((file.usual, copy.map(String::into_bytes)));
        }
        for name in CARGO_CONFIGS.into_iter().filter(|_| has_rule(CARGO_CONFIGS[0])) {
            let path = found.real.join(name);
            let config = self.reader.read(&path);
            let for_its_ca =
                SettingsFile { usual: name, variables: &[], format: Format::Toml, keys: "http/cainfo" };
            self.filtered(&path, &for_its_ca, certificates);
            let without = config.as_deref().and_then(credentials::cargo_config);
            found.redacted |= without.is_some();
            copies.push((name, without.or(config)));
        }
        // Always a copy or a whiteout, as the owner may write a token there at any time.
        for (name, copy) in copies {
            found.mask.retain(|(other, _)| other != name);
            found.mask.push((name.into(), copy.map_or(Node::Whiteout, Node::File)));
        }
        found.mask.sort_by(|a, b| a.0.cmp(&b.0));
    }

    /// What is kept of the file at `path`, if anything is.
    fn filtered(
        &mut self,
        path: &Path,
        file: &SettingsFile,
        certificates: &mut Vec<PathBuf>,
    ) -> Option<String> {
        if !self.exists(path) {
            return None;
        }
        let mut filter = Filter::new(file.keys);
        let text = match file.format {
            Format::Ssh => self.ssh_config(path),
            _ => self.read_text(path),
        };
        let Some(kept) = text.and_then(|text| filter.apply(file.format, &text)) else {
            if path.is_file() {
                self.tools.lacks(path, "cannot be read as settings, so the cell has no copy", None);
            }
            return None;
        };
        let home = &self.reader.policy.home;
        let paths =
            filter.certificates.iter().map(|it| it.strip_prefix("~/").map_or(it.into(), |it| home.join(it)));
        certificates.extend(paths.filter(|it| it.is_absolute()));
        Some(kept).filter(|it| !it.is_empty())
    }

    pub(super) fn read_text(&mut self, path: &Path) -> Option<String> {
        Some(String::from_utf8_lossy(&self.reader.read(path)?).trim_start_matches('\u{feff}').into())
    }
}
