//! The owner's own CAs. Only certificates are copied, since a private key may share their file.

use std::fs;
use std::path::Path;

use super::{Extra, Finder};
use crate::scan::{Aspect, credentials, read_small};

impl Finder<'_> {
    /// Shows a file of certificates, or each one in a directory.
    pub(super) fn copy_certificates(&mut self, named: &Path) {
        if self.reader.is_writable(named) || !self.visited.insert(named.into()) || !self.exists(named) {
            return;
        }
        self.reader.stats.add(named, Aspect::Content);
        let Some(followed) = self.follow(named, named) else { return };
        self.link(named, &followed);
        if self.sees(&followed.real) {
            return;
        }
        let Ok(entries) = fs::read_dir(&followed.real) else {
            if !self.copy_certificate(named, &followed.real) {
                self.tools.lacks(named, "is not shown, as it holds no certificate in PEM form", Some(named));
            }
            return;
        };
        for entry in entries.flatten() {
            if let Some(file) = self.follow(named, &entry.path())
                && (self.sees(&file.real) || self.copy_certificate(named, &file.real))
            {
                self.link(named, &file);
            }
        }
    }

    fn copy_certificate(&mut self, named: &Path, real: &Path) -> bool {
        let found = read_small(real).and_then(|text| credentials::certificates(&text));
        found.map(|text| self.add(named, real, Extra::Text(text))).is_some()
    }
}
