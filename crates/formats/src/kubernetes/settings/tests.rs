use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn set(settings: &Settings, key: &str, value: &str) -> Result<Settings, String> {
    settings.changed(&[(format!("{PREFIX}{key}"), value.into())].into())
}

#[test]
fn a_bad_value_is_refused_with_its_cure() {
    for (key, value, said) in [
        ("pod_range", "10.96.0.0/14", "overlap"),
        ("pod_range", "10.1.2.3/16", "begins at 10.1.0.0"),
        ("pod_range", "10.1.0.0/24", "/12 to /22"),
        ("service_range", "127.0.0.0/16", "cannot be routed"),
        ("network", "flannel", "wireguard or none"),
        ("flags.kubectl.v", "2", "the programs are"),
        ("flags.kubelet.--v", "2", "without the flag's dashes"),
        ("flags.kube-apiserver.etcd-prefix", "/ashlar", "sets this flag itself"),
        ("mirrors.example.org", "https://me:secret@mirror.example", "a password goes in"),
        ("credentials.example.org", "secret", "USER:PASSWORD"),
        ("flags.kube-apiserver.oidc-issuer-url", "https://id.example", "and oidc-client-id together"),
        ("flags.kube-apiserver.oidc-ca-file", "/etc/ca.pem", "kubernetes.certificates.NAME"),
        ("proxy", "http://me:secret@proxy.example:3128", "a password goes in"),
        ("certificates.own", "-----BEGIN PRIVATE KEY-----\nsecret\n-----END PRIVATE KEY-----", "and no key"),
        ("load_balancer_range", "10.0.0.9-10.0.0.1", "such as"),
        ("load_balancer_range", "10.244.3.0/28", "overlaps"),
        ("api_address", "127.0.0.1", "cannot be routed"),
        ("service_proxy", "none", "network=none"),
        ("pod_security", "off", "baseline or restricted"),
        ("domain", "a\nb", "one line"),
        ("domian", "x", "no such setting"),
        ("domian", "", "no setting"),
    ] {
        let error = set(&Settings::default(), key, value).unwrap_err();
        assert!(error.contains(said) && !error.contains("secret"), "{key}: {error}");
    }
}

#[test]
fn a_password_is_given_only_to_those_who_ask_and_can_be_unset() {
    let settings = set(&Settings::default(), "credentials.Mirror.example:5000", " me:se:cret ").unwrap();
    assert_eq!(settings.credentials["mirror.example:5000"], ("me".into(), "se:cret".into()));
    assert!(!format!("{settings:?} {:?}", settings.given(false)).contains("cret"));
    assert_eq!(Settings::stored(&settings.given(true)), settings);
    assert_eq!(set(&settings, "credentials.mirror.example:5000", "").unwrap(), Settings::default());
}

#[test]
fn a_newer_versions_key_outlives_a_change() {
    let stored = Settings::stored(&[("kubernetes.future".into(), "1".into())].into());
    assert_eq!(set(&stored, "mtu", "1300").unwrap().given(false)["kubernetes.future"], "1");
}

#[test]
fn only_a_new_cluster_is_confined_unasked_and_an_empty_value_never_opens_it() {
    let (old, new) = (Settings::default(), Settings::founding());
    assert_eq!((old.pod_security, old.seccomp, old.default_storage_class), ("privileged", false, false));
    assert_eq!((new.pod_security, new.seccomp, new.default_storage_class), ("baseline", true, true));
    assert_eq!(set(&set(&new, "pod_security", "Restricted").unwrap(), "pod_security", "").unwrap(), new);
}

#[test]
fn a_certificate_reads_the_same_however_it_was_saved() {
    let pem =
        format!("-----BEGIN CERTIFICATE-----\nMII{}\nAAA=\n-----END CERTIFICATE-----\n", "B".repeat(61));
    for saved in [pem.clone(), format!("\u{feff}subject=CN = A\r\n{}", pem.replace('\n', "\r\n"))] {
        let settings = set(&Settings::default(), "certificates.own", &saved).unwrap();
        assert_eq!(Settings::stored(&settings.given(true)).certificates["own"], pem);
    }
}

#[test]
fn subnets_end_with_the_range() {
    let subnets = [0, 1, 256, 257, u32::MAX].map(|number| Settings::default().pod_subnet(number));
    assert_eq!(subnets, [None, "10.244.0.0/24".parse().ok(), "10.244.255.0/24".parse().ok(), None, None]);
}

fn matches_slowly(pattern: &[u8], text: &[u8]) -> bool {
    match pattern.split_first() {
        None => text.is_empty(),
        Some((b'*', rest)) => (0..=text.len()).any(|skip| matches_slowly(rest, &text[skip..])),
        Some((first, rest)) => text.first() == Some(first) && matches_slowly(rest, &text[1..]),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), ..ProptestConfig::default() })]

    #[test]
    fn patterns_match_as_by_trying_every_way(pattern in "[ab*]{0,6}", text in "[ab]{0,7}") {
        prop_assert_eq!(matches(&pattern, &text), matches_slowly(pattern.as_bytes(), text.as_bytes()));
    }

    #[test]
    fn what_is_taken_reads_back_the_same(key in 0..DEFAULTS.len(), value in "[0-9a-c./*, sm]{0,14}") {
        if let Ok(settings) = set(&Settings::default(), DEFAULTS[key].0, &value) {
            prop_assert_eq!(Settings::stored(&settings.given(true)), settings);
        }
    }
}
