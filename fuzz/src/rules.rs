//! Each word of the input as a rule and as a target. Nothing is looked up or connected to.

use std::net::{IpAddr, SocketAddr};

use crate::check_refusal;
use execd_policy::net::address::is_public;
use execd_policy::net::rule::{Host, Rule, Target, choose, may_ask, may_connect};

/// Few, since they are tried in threes.
const WORDS: usize = 4;

pub fn check(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let words = text.splitn(WORDS, ' ');
    let targets: Vec<_> = words.clone().filter_map(|word| Target::parse(word, Some(443)).ok()).collect();
    let rules: Vec<_> = words.flat_map(|word| Rule::expand(word).map_err(check_refusal)).flatten().collect();
    for rule in &rules {
        let printed = rule.to_string();
        assert!(printed.bytes().all(|byte| byte.is_ascii_graphic() && !byte.is_ascii_uppercase()));
        assert_eq!(Rule::expand(&printed), Ok(vec![rule.clone()]));
        assert!(rule.covers(rule));
        for narrower in rules.iter().filter(|other| rule.covers(other)) {
            assert!(narrower == rule || !narrower.covers(rule));
            assert!(rules.iter().all(|third| !narrower.covers(third) || rule.covers(third)));
            assert!(targets.iter().all(|target| !may_ask([narrower], target) || may_ask([rule], target)));
        }
        for target in &targets {
            assert_eq!(may_ask([rule], target), says(&printed, target), "{rule} {target}");
        }
    }
    targets.iter().for_each(check_target);
    check_addresses(&rules, &targets);
}

/// Whether a rule allows a target, going by their text alone.
fn says(rule: &str, Target { host, port }: &Target) -> bool {
    let hosts = rule.strip_suffix(&format!(":{port}")).unwrap_or(rule);
    match (host, hosts.strip_prefix('*')) {
        (Host::Name(name), Some(suffix)) => name.ends_with(suffix),
        (Host::Address(address), _) if hosts == "all" => is_public(*address),
        _ => hosts == "all" || hosts == host.to_string(),
    }
}

fn check_target(target: &Target) {
    let printed = target.to_string();
    assert_eq!(Target::parse(&printed, None).as_ref(), Ok(target));
    // A denial offers this text as the rule that is lacking, so it must allow nothing more.
    assert_eq!(Rule::expand(&printed), Ok(vec![target.clone().into()]));
    if let Host::Name(name) = &target.host {
        let is_number = |label: &str| match label.strip_prefix("0x") {
            Some(hex) => hex.bytes().all(|byte| byte.is_ascii_hexdigit()),
            None => label.bytes().all(|byte| byte.is_ascii_digit()),
        };
        assert!(!name.split('.').all(is_number), "a resolver reads {name} as an address");
    }
}

/// Takes the targets that are addresses for what a name resolved to, and the last of them for the machine's own.
fn check_addresses(rules: &[Rule], targets: &[Target]) {
    let address = |target: &Target| match target.host {
        Host::Address(ip) => Some(SocketAddr::new(ip, target.port)),
        Host::Name(_) => None,
    };
    let found: Vec<_> = targets.iter().filter_map(address).collect();
    let own = Vec::from_iter(found.last().map(SocketAddr::ip));
    for rule in rules {
        for &address in &found {
            let named = !rule.to_string().starts_with("all") && says(&rule.to_string(), &address.into());
            let allowed = may_connect([rule], address, &own);
            assert!(named || !allowed || !is_inner(address.ip()) && !own.contains(&address.ip()));
            assert!(allowed || !named);
            if let IpAddr::V4(ip) = address.ip() {
                assert_eq!(may_connect([rule], (ip.to_ipv6_mapped(), address.port()).into(), &own), allowed);
            }
        }
        let allowed: Vec<_> = found.iter().filter(|it| may_connect([rule], **it, &own)).collect();
        match choose([rule], &found, &own) {
            Ok(chosen) => {
                assert!(chosen.iter().all(|it| allowed.contains(&it)));
                assert_eq!(chosen.is_empty(), found.is_empty());
            }
            Err(lacking) => assert!(allowed.is_empty() && targets.contains(&lacking)),
        }
    }
}

/// What the standard library knows to be off the internet.
fn is_inner(ip: IpAddr) -> bool {
    let local = match ip {
        IpAddr::V4(ip) => ip.is_private() || ip.is_link_local() || ip.is_broadcast() || ip.is_documentation(),
        IpAddr::V6(ip) => ip.is_unique_local() || ip.is_unicast_link_local() || ip.to_ipv4().is_some(),
    };
    local || ip.is_loopback() || ip.is_unspecified() || ip.is_multicast()
}
