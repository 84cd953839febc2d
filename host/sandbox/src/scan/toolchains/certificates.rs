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
                self.tools.lacks(
                    named,
                    "is not shown, as it is neither PEM with a certificate nor a store without keys",
                    Some(named),
                );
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
        let found = read_small(real).and_then(|file| match is_trust_store(&file) {
            true => Some(file),
            false => credentials::certificates(&file).map(String::into_bytes),
        });
        found.map(|content| self.add(named, real, Extra::File(content))).is_some()
    }
}

/// Whether this is a key store of Java's that holds certificates and no key.
fn is_trust_store(file: &[u8]) -> bool {
    const JKS: &[u8] = b"\xfe\xed\xfe\xed\0\0\0\x02";
    /// The start of the OIDs of PKCS #12's bags, of which 3 is a certificate's. A key's bag is not itself encrypted.
    const BAG: &[u8] = b"\x06\x0b\x2a\x86\x48\x86\xf7\x0d\x01\x0c\x0a\x01";
    if let Some(entries) = file.strip_prefix(JKS) {
        return only_certificates(entries).is_some();
    }
    // A sequence with a length of two or three bytes, and in it the version 3.
    let is_pkcs12 = matches!(file, [0x30, 0x82, _, _, 2, 1, 3, ..] | [0x30, 0x83, _, _, _, 2, 1, 3, ..]);
    is_pkcs12 && file.windows(BAG.len() + 1).all(|it| it.strip_prefix(BAG).is_none_or(|kind| kind == [3]))
}

/// Walks a JKS file from its count of entries to its digest.
fn only_certificates(mut rest: &[u8]) -> Option<()> {
    fn number(rest: &mut &[u8], bytes: usize) -> Option<usize> {
        Some(rest.split_off(..bytes)?.iter().fold(0, |sum, byte| sum << 8 | usize::from(*byte)))
    }
    for _ in 0..number(&mut rest, 4)? {
        number(&mut rest, 4).filter(|tag| *tag == 2)?;
        // The alias and its date, the certificate's type, and the certificate.
        for (length_bytes, more) in [(2, 8), (2, 0), (4, 0)] {
            let length = number(&mut rest, length_bytes)?;
            rest.split_off(..length + more)?;
        }
    }
    (rest.len() == 20).then_some(())
}
