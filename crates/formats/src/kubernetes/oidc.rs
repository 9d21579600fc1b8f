//! The API server's `--oidc-` flags. It refuses them beside an authentication file, so they go into that file.

use std::collections::BTreeMap;

use serde_json::{Value, json};

pub const PROGRAM: &str = "kube-apiserver";
pub const FLAG_PREFIX: &str = "oidc-";
const FLAGS: [&str; 7] = [
    "issuer-url",
    "client-id",
    "username-claim",
    "username-prefix",
    "groups-claim",
    "groups-prefix",
    "required-claim",
];

type Flags = BTreeMap<(String, String), String>;

fn flag<'a>(flags: &'a Flags, name: &str) -> Option<&'a str> {
    flags.get(&(PROGRAM.into(), format!("{FLAG_PREFIX}{name}"))).map(String::as_str)
}

pub(super) fn check(flags: &Flags) -> Result<(), String> {
    let own = || flags.keys().filter(|(program, _)| program == PROGRAM).map(|(_, flag)| flag);
    let given: Vec<_> = own().filter_map(|flag| flag.strip_prefix(FLAG_PREFIX)).collect();
    let problem = match given.iter().find(|name| !FLAGS.contains(name)) {
        _ if given.is_empty() => return Ok(()),
        Some(&"ca-file") => {
            "give the issuer's CA as kubernetes.certificates.NAME, not as oidc-ca-file".into()
        }
        Some(other) => format!("there is no flag oidc-{other}; after oidc- come {}", FLAGS.join(", ")),
        None if own().any(|flag| flag == "authentication-config") => {
            "the oidc- flags do not go with an authentication-config of your own; put the issuer in that"
                .into()
        }
        None if flag(flags, "client-id").is_none()
            || !flag(flags, "issuer-url").is_some_and(|url| url.starts_with("https://")) =>
        {
            "set oidc-issuer-url, an https:// URL, and oidc-client-id together".into()
        }
        None if flag(flags, "required-claim")
            .is_some_and(|all| all.split(',').any(|it| !it.contains('='))) =>
        {
            "write oidc-required-claim as CLAIM=VALUE, with commas between several".into()
        }
        None => return Ok(()),
    };
    Err(problem)
}

/// An entry for `jwt` in an AuthenticationConfiguration, with the defaults that the flags have.
pub fn authenticator(flags: &Flags) -> Option<Value> {
    let (issuer, client) = (flag(flags, "issuer-url")?, flag(flags, "client-id")?);
    let claim = flag(flags, "username-claim").unwrap_or("sub");
    let prefix = match flag(flags, "username-prefix") {
        Some("-") => String::new(),
        Some(prefix) => prefix.into(),
        None if claim == "email" => String::new(),
        None => format!("{issuer}#"),
    };
    let mut mappings = json!({"username": {"claim": claim, "prefix": prefix}});
    if let Some(claim) = flag(flags, "groups-claim") {
        mappings["groups"] =
            json!({"claim": claim, "prefix": flag(flags, "groups-prefix").unwrap_or_default()});
    }
    let required =
        flag(flags, "required-claim").unwrap_or_default().split(',').filter_map(|it| it.split_once('='));
    let rules = required.map(|(claim, value)| json!({"claim": claim.trim(), "requiredValue": value.trim()}));
    Some(json!({
        "issuer": {"url": issuer, "audiences": [client]},
        "claimMappings": mappings,
        "claimValidationRules": Vec::from_iter(rules),
    }))
}
