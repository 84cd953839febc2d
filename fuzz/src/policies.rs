//! The input as a policy file, and each of its lines as a secret's rule and as an image's name. No source is read.

use std::io::Write;

use execd_policy::image_name::ImageName;
use execd_policy::{SecretRule, read_policy};
use execd_proto::{Error, Policy, secret_name};

use crate::check_refusal;

pub fn check(input: &[u8]) {
    let (mut file, mut policy) = (tempfile::NamedTempFile::new().unwrap(), Policy::default());
    file.write_all(input).unwrap();
    match read_policy(file.path(), &mut policy) {
        Ok(sources) => {
            policy.secrets.iter().for_each(|it| assert_eq!(check_rule(it).as_ref(), Some(it)));
            assert!(sources.keys().all(|name| policy.secrets.iter().any(|it| secret_name(it) == name)));
        }
        // Its advice may end in an example.
        Err(error) => check_refusal(Error { next: format!("{}.", error.next), ..error }),
    }
    for line in String::from_utf8_lossy(input).lines() {
        check_rule(line);
        let Ok(name) = ImageName::parse(line).map_err(check_refusal) else { continue };
        assert_eq!(ImageName::parse(&name.to_string()).as_ref(), Ok(&name));
        // These go into a URL as they are.
        if let ImageName::Registry(_) = name {
            let is_plain = |it: char| it.is_ascii_alphanumeric() || "._-/:@[]".contains(it);
            assert!(name.to_string().chars().all(is_plain) && !name.to_string().contains("/."), "{name}");
        }
    }
}

/// Gives its one spelling.
fn check_rule(text: &str) -> Option<String> {
    let rule = SecretRule::try_from(text.to_owned()).map_err(check_refusal).ok()?;
    assert_eq!(SecretRule::try_from(rule.to_string()).as_ref(), Ok(&rule));
    assert!(
        rule.allows_path(&format!("{}/a", rule.prefix)) && !rule.allows_path(&format!("{}a", rule.prefix))
    );
    Some(rule.to_string())
}
