//! Rules and addresses, as pure functions. Nothing here is looked up or connected to.

use std::net::{IpAddr, SocketAddr};

use execd_policy::net::rule::{Host, Rule, Target, choose, may_ask, may_connect};
use proptest::prelude::*;
use proptest::test_runner::TestRunner;

fn rules(entries: &str) -> Vec<Rule> {
    entries.split_whitespace().flat_map(|entry| Rule::expand(entry).unwrap()).collect()
}

fn spelled(entries: &str) -> String {
    rules(entries).iter().map(Rule::to_string).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_rule_has_one_spelling() {
    for (given, kept) in [
        ("Example.TEST.", "example.test"),
        ("*.Example.test:0443", "*.example.test:443"),
        ("::1", "[::1]"),
        ("[0:0::1]:80", "[::1]:80"),
        ("[::ffff:10.0.0.1]:80", "10.0.0.1:80"),
        ("10.0.0.1.", "10.0.0.1"),
        ("ALL all:443", "all all:443"),
        ("pip", "pypi.org:443 files.pythonhosted.org:443"),
        ("NPM.", "registry.npmjs.org:443 registry.yarnpkg.com:443 repo.yarnpkg.com:443"),
        ("npm:80", "npm:80"),
    ] {
        assert_eq!(spelled(given), kept);
    }
    for (preset, target) in [
        ("cargo", "index.crates.io:443"),
        ("rustup", "static.rust-lang.org:443"),
        ("apt", "deb.debian.org:80"),
        ("uv", "files.pythonhosted.org:443"),
        ("go", "sum.golang.org:443"),
        ("maven", "repo.maven.apache.org:443"),
        ("gradle", "plugins.gradle.org:443"),
        ("github", "api.github.com:443"),
        ("github", "lfs.github.com:443"),
        ("github", "github.com:22"),
    ] {
        assert!(may_ask(&rules(preset), &Target::parse(target, None).unwrap()), "{preset}");
    }
}

#[test]
fn what_is_no_rule_is_refused() {
    let (label, name) = ("a".repeat(63), ["a"; 127].join("."));
    assert_eq!(rules(&format!("{label} {name}")).len(), 2);
    let odd = "* *. a.*.test *a.test .test a..test https://a.test a.test/ 10.0.0.0/8 u@a.test é.test a.test: :80 \
        a.test:0 a.test:65536 a.test:+1 a.test:http *.10.0.0.1 [10.0.0.1] [::1 fe80::1%lo \
        127.1 2130706433 0x7f.0.0.1 0177.0.0.1 127.0.0.0x1 0X7F000001 1.2.3.4.5 1.2.3.256";
    for entry in
        odd.split_whitespace().chain(["", " a.test", "a\0.test", "a.test\r\n", &(label + "a"), &(name + "a")])
    {
        assert_eq!(
            Rule::expand(entry).map_err(|error| error.code),
            Err("invalid_request".into()),
            "{entry:?}"
        );
    }
}

#[test]
fn a_target_needs_a_rule_for_its_host_and_port() {
    for (entries, target, allowed) in [
        ("", "a.test:443", false),
        ("a.test", "A.test.:22", true),
        ("a.test", "b.a.test:443", false),
        ("a.test", "a.test.b.test:443", false),
        ("a.test:443", "a.test:80", false),
        ("*.a.test", "c.b.a.test:443", true),
        ("*.a.test", "a.test:443", false),
        ("*.a.test", "ba.test:443", false),
        ("all", "a.test:22", true),
        ("all:443", "a.test:22", false),
        ("all", "11.0.0.1:22", true),
        ("all", "10.0.0.1:22", false),
        ("all", "[::ffff:127.0.0.1]:22", false),
        ("10.0.0.1", "[::ffff:a00:1]:22", true),
        ("10.0.0.1:80", "10.0.0.1:22", false),
    ] {
        assert_eq!(
            may_ask(&rules(entries), &Target::parse(target, None).unwrap()),
            allowed,
            "{entries} {target}"
        );
    }
}

#[test]
fn a_rule_covers_only_narrower_ones() {
    for (wide, narrow) in [
        ("all", "all:443"),
        ("all", "*.a.test"),
        ("*.test", "*.a.test"),
        ("*.a.test", "b.a.test:80"),
        ("10.0.0.1", "10.0.0.1:80"),
    ] {
        let (wide, narrow) = (&rules(wide)[0], &rules(narrow)[0]);
        assert!(wide.covers(narrow) && wide.covers(wide) && !narrow.covers(wide), "{wide} {narrow}");
    }
    // It may be the machine's own.
    assert!(!rules("all")[0].covers(&rules("11.0.0.1")[0]));
}

#[test]
fn an_address_that_is_not_public_needs_a_rule_that_names_it() {
    let own: IpAddr = "11.0.0.9".parse().unwrap();
    let inner = "0.0.0.0 0.255.255.255 10.0.0.0 10.255.255.255 100.64.0.0 100.127.255.255 127.0.0.1 127.255.255.255 \
        168.63.129.16 169.254.0.0 169.254.255.255 172.16.0.0 172.31.255.255 192.0.0.1 192.168.0.0 192.168.255.255 \
        198.19.255.255 224.0.0.1 255.255.255.255 :: ::1 ::10.0.0.1 ::ffff:10.0.0.1 ::ffff:0:a00:1 64:ff9b::a00:1 \
        64:ff9b::7f00:1 64:ff9b:1::1 2001::1 2001:db8::1 2002:a00:1:: fc00::1 fdff::1 fe80::1 fec0::1 ff02::1 \
        11.0.0.9 ::ffff:11.0.0.9";
    for ip in inner.split_whitespace() {
        let address = SocketAddr::new(ip.parse().unwrap(), 80);
        let allowed = |entries: &str| may_connect(&rules(entries), address, &[own]);
        assert!(!allowed(&format!("all a.test {}", SocketAddr::new(address.ip(), 81))), "{ip}");
        assert!(allowed(ip) && allowed(&address.to_string()), "{ip}");
    }
    let public = "9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 126.255.255.255 128.0.0.0 169.253.255.255 \
        169.255.0.0 172.15.255.255 172.32.0.0 192.167.255.255 192.169.0.0 223.255.255.255 ::ffff:11.0.0.1 \
        64:ff9b::b00:1 2001:200::1 2a00::1";
    for ip in public.split_whitespace() {
        assert!(may_connect(&rules("a.test"), SocketAddr::new(ip.parse().unwrap(), 80), &[own]), "{ip}");
    }
}

#[test]
fn of_a_names_addresses_only_the_allowed_are_tried() {
    let list = |all: &str| all.split(' ').map(|it| it.parse().unwrap()).collect::<Vec<SocketAddr>>();
    let chosen = |found| choose(&rules("a.test"), &list(found), &[]).map_err(|lacking| lacking.to_string());
    assert_eq!(chosen("10.0.0.1:80 [::ffff:11.0.0.1]:80"), Ok(list("11.0.0.1:80")));
    assert_eq!(
        chosen("[2a00::1]:80 [2a00::2]:80 [2a00::3]:80 11.0.0.1:80"),
        Ok(list("[2a00::1]:80 [2a00::2]:80 11.0.0.1:80"))
    );
    assert_eq!(chosen("[::1]:80 127.0.0.1:80"), Err("127.0.0.1:80".into()));
}

#[test]
fn whatever_is_accepted_reads_back_the_same_and_allows_itself() {
    let text = r"(\*\.|\[|::|all|0x|127|ffff|[a-cA-C01.:\]é/-]){0,9}";
    let holds = |text: String| {
        for rule in Rule::expand(&text).into_iter().flatten() {
            prop_assert_eq!(Rule::expand(&rule.to_string()), Ok(vec![rule]));
        }
        if let Ok(target) = Target::parse(&text, Some(80)) {
            prop_assert!(may_ask(&rules(&target.to_string()), &target));
            prop_assert!(!matches!(target.host, Host::Name(name) if name.parse::<IpAddr>().is_ok()));
        }
        Ok(())
    };
    (0..8).fold(TestRunner::deterministic(), |mut runner, _| {
        runner.run(&text, holds).unwrap();
        TestRunner::new_with_rng(runner.config().clone(), runner.new_rng())
    });
}
