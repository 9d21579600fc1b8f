//! Clusters: how a node config enters one, what can be set while it runs, and the names in it.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::network::is_hostname;
use crate::signed::PublicKey;
use crate::units::{ByteSize, GIB, MIB, Span};
use crate::{ConfigError, kubernetes};

pub const LAYER: &str = "cluster";
pub const CONSENSUS_MEMBER: &str = "consensus-member";
pub const KUBERNETES_CONTROLLER: &str = "kubernetes-controller";
pub const CURATOR_PORT: u16 = 7444;
pub const ETCD_PEER_PORT: u16 = 2380;
pub const MAX_LABELS: usize = 64;

/// Etcd's makers advise against more.
pub const QUOTAS: RangeInclusive<u64> = MIB..=8 * GIB;

const ID_PREFIX: &str = "node-";

/// A DNS label, made of the first half of the key's fingerprint.
pub fn node_id(key: &PublicKey) -> String {
    id_of_fingerprint(&key.fingerprint())
}

pub fn id_of_fingerprint(fingerprint: &str) -> String {
    ID_PREFIX.chars().chain(fingerprint.chars().filter(char::is_ascii_hexdigit).take(16)).collect()
}

/// Whether `name` is a node's id, or the start of one.
pub fn begins_id(name: &str) -> bool {
    let is_digits =
        |digits: &str| (4..=16).contains(&digits.len()) && digits.bytes().all(|b| b.is_ascii_hexdigit());
    name.strip_prefix(ID_PREFIX).is_some_and(is_digits)
}

/// The `[cluster]` table of a node config. It counts only until the node has a cluster, but for `subnet`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "authoring", derive(schemars::JsonSchema), serde(deny_unknown_fields))]
#[serde(default)]
pub struct ClusterConfig {
    /// Founds a cluster.
    pub bootstrap: Option<Bootstrap>,
    /// Joins one. `ashlar cluster ticket` writes this.
    pub join: Option<Join>,
    /// Other nodes reach this one at its address in this subnet. Without it: at its first address.
    #[cfg_attr(feature = "authoring", schemars(with = "Option<String>"))]
    pub subnet: Option<IpNet>,
}

/// What cannot be changed once a cluster is founded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "authoring", derive(schemars::JsonSchema), serde(deny_unknown_fields))]
#[serde(default)]
pub struct Bootstrap {
    /// How long etcd's members wait for an unreachable leader.
    pub election_timeout: Span,
    /// The most live data that Kubernetes may keep in etcd. Without it: a quarter of the disk, up to 8 GiB.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quota: Option<ByteSize>,
    /// Kubernetes's first settings, as for `ashlar cluster config set` but without "kubernetes." before each key.
    pub kubernetes: BTreeMap<String, String>,
}

impl Bootstrap {
    pub fn kubernetes_settings(&self) -> Result<kubernetes::Settings, String> {
        let values =
            self.kubernetes.iter().map(|(key, value)| ([kubernetes::PREFIX, key].concat(), value.clone()));
        match kubernetes::Settings::founding().changed(&values.collect())? {
            settings if settings.credentials.is_empty() => Ok(settings),
            _ => {
                Err("a node config is not kept secret; give passwords to `ashlar cluster config set`".into())
            }
        }
    }
}

impl Default for Bootstrap {
    fn default() -> Self {
        Self { election_timeout: Span::seconds(2), quota: None, kubernetes: BTreeMap::new() }
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "authoring", derive(schemars::JsonSchema), serde(deny_unknown_fields))]
pub struct Join {
    /// Addresses or host names of consensus members. One that answers is enough.
    pub addresses: Vec<String>,
    /// The public key of the cluster's certificate authority.
    #[cfg_attr(feature = "authoring", schemars(with = "String"))]
    pub ca: PublicKey,
    /// A secret, until it has expired or is used up.
    pub ticket: String,
}

impl fmt::Debug for Join {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Join")
            .field("addresses", &self.addresses)
            .field("ca", &self.ca)
            .finish_non_exhaustive()
    }
}

impl ClusterConfig {
    /// `roles` are the config's, and `known` the image's.
    pub fn check(&self, roles: &[String], known: &[&str]) -> Result<(), ConfigError> {
        let require = |holds: bool, key: &str, problem: &str| {
            if holds { Ok(()) } else { Err(ConfigError::new(key, problem)) }
        };
        let enters = self.bootstrap.is_some() || self.join.is_some();
        let problem = "the image cannot be in a cluster; add \"cluster\" to include in its manifest";
        require(!enters || known.contains(&CONSENSUS_MEMBER), "cluster", problem)?;
        require(
            self.bootstrap.is_none() || self.join.is_none(),
            "cluster",
            "give bootstrap or join, not both",
        )?;
        let problem =
            "only a cluster gives consensus-member; remove it, and use [cluster.bootstrap] to create one";
        require(
            self.bootstrap.is_some() || !roles.iter().any(|role| role == CONSENSUS_MEMBER),
            "roles",
            problem,
        )?;
        let is_of_kubernetes = |role: &String| [KUBERNETES_CONTROLLER, kubernetes::WORKER].contains(&&**role);
        let problem = "Kubernetes runs only in a cluster; to create one, add [cluster.bootstrap] to a node config, \
                       or the role kubernetes-controller to a manifest's [node]";
        require(enters || !roles.iter().any(is_of_kubernetes), "roles", problem)?;
        if let Some(bootstrap @ Bootstrap { election_timeout, quota, .. }) = &self.bootstrap {
            bootstrap
                .kubernetes_settings()
                .map_err(|problem| ConfigError::new("cluster.bootstrap.kubernetes", problem))?;
            let in_range = (500..=30_000).contains(&election_timeout.0.as_millis());
            require(in_range, "cluster.bootstrap.election_timeout", "give from \"500ms\" to \"30s\"")?;
            require(
                quota.is_none_or(|quota| QUOTAS.contains(&quota.0)),
                "cluster.bootstrap.quota",
                "give from \"1MiB\" to \"8GiB\"",
            )?;
        }
        if let Some(Join { addresses, ticket, .. }) = &self.join {
            let problem =
                "a node that joins takes its roles from the cluster; give them to its ticket instead";
            require(roles.is_empty(), "roles", problem)?;
            let are_hosts = addresses.iter().all(|host| host.parse::<IpAddr>().is_ok() || is_hostname(host));
            let problem = "give 1 to 16 addresses or host names of consensus members, without ports";
            require(are_hosts && (1..=16).contains(&addresses.len()), "cluster.join.addresses", problem)?;
            let problem = "this is not a whole ticket; make one with `ashlar cluster ticket`";
            require(split_ticket(ticket).is_some(), "cluster.join.ticket", problem)?;
        }
        Ok(())
    }

    /// For showing to someone who may read the config but not bring nodes in.
    pub fn hide_secrets(&mut self) {
        if let Some(join) = &mut self.join {
            join.ticket = format!("{}.hidden", join.ticket.split('.').next().unwrap_or_default());
        }
    }
}

/// A ticket's id and secret.
pub fn split_ticket(token: &str) -> Option<(String, [u8; 16])> {
    let (id, secret) = token.trim().split_once('.')?;
    let id: [u8; 4] = hex::FromHex::from_hex(id).ok()?;
    Some((hex::encode(id), hex::FromHex::from_hex(secret).ok()?))
}

/// As Kubernetes has them, so that they can be mirrored there: `[DOMAIN/]NAME`, and a name or nothing.
pub fn check_label(key: &str, value: &str) -> Result<(), String> {
    let is_word = |word: &str| {
        let ends_well = [word.chars().next(), word.chars().last()]
            .iter()
            .all(|c| c.is_some_and(|c| c.is_ascii_alphanumeric()));
        word.len() <= 63
            && ends_well
            && word.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b))
    };
    let key_is_good = key
        .split_once('/')
        .map_or_else(|| is_word(key), |(domain, name)| is_hostname(domain) && is_word(name));
    if key_is_good && (value.is_empty() || is_word(value)) {
        return Ok(());
    }
    let rule = "use up to 63 letters, digits, '-', '_' and '.', and begin and end with a letter or digit";
    Err(format!("{:?} is not a label; for its name and its value, {rule}", format!("{key}={value}")))
}

/// What `ashlar cluster config` changes while the cluster runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    pub heartbeat_interval: Span,
    /// A node that has been unreachable this long is not healthy.
    pub unhealthy_after: Span,
    pub certificate_lifetime: Span,
    /// How long a new member of etcd has to catch up.
    pub join_timeout: Span,
    /// How much history etcd keeps, and how often its files are looked after.
    pub compaction_interval: Span,
    /// How often each member takes a snapshot, and how many it keeps.
    pub snapshot_interval: Span,
    pub snapshots_kept: u8,
    /// In place of [`Bootstrap::quota`].
    pub etcd_quota: Option<ByteSize>,
    pub log_level: LogLevel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogLevel {
    Error,
    Warning,
    Info,
    Debug,
}

const LOG_LEVELS: [(&str, LogLevel); 4] = [
    ("error", LogLevel::Error),
    ("warning", LogLevel::Warning),
    ("info", LogLevel::Info),
    ("debug", LogLevel::Debug),
];

impl Default for Settings {
    fn default() -> Self {
        Self {
            heartbeat_interval: Span::seconds(10),
            unhealthy_after: Span::seconds(40),
            certificate_lifetime: Span::seconds(86_400),
            join_timeout: Span::seconds(300),
            compaction_interval: Span::seconds(300),
            snapshot_interval: Span::seconds(6 * 3600),
            snapshots_kept: 4,
            etcd_quota: None,
            log_level: LogLevel::Info,
        }
    }
}

impl Settings {
    /// Each with its least value in milliseconds.
    fn spans(&mut self) -> [(&'static str, &mut Span, u128); 6] {
        [
            ("heartbeat_interval", &mut self.heartbeat_interval, 100),
            ("unhealthy_after", &mut self.unhealthy_after, 200),
            ("certificate_lifetime", &mut self.certificate_lifetime, 4000),
            ("join_timeout", &mut self.join_timeout, 1000),
            ("compaction_interval", &mut self.compaction_interval, 1000),
            ("snapshot_interval", &mut self.snapshot_interval, 1000),
        ]
    }

    pub fn values(mut self) -> BTreeMap<String, String> {
        let level =
            LOG_LEVELS.iter().find(|(_, level)| *level == self.log_level).map_or("", |(name, _)| name);
        let spans = self.spans().map(|(key, span, _)| (key.into(), span.to_string()));
        spans
            .into_iter()
            .chain([
                ("log_level".into(), level.into()),
                (
                    "etcd_quota".into(),
                    self.etcd_quota.map_or("auto".into(), |it| format!("{}MiB", it.0 / MIB)),
                ),
                ("snapshots_kept".into(), self.snapshots_kept.to_string()),
            ])
            .collect()
    }

    fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        if key == "log_level" {
            let found = LOG_LEVELS.iter().find(|(name, _)| name.eq_ignore_ascii_case(value.trim()));
            self.log_level = found.ok_or("log_level: give error, warning, info or debug")?.1;
            return Ok(());
        }
        if key == "etcd_quota" {
            let size = value.parse().ok().filter(|size: &ByteSize| QUOTAS.contains(&size.0));
            self.etcd_quota = match size {
                Some(size) => Some(ByteSize(size.0.next_multiple_of(MIB))),
                None if ["", "auto"].contains(&&*value.trim().to_ascii_lowercase()) => None,
                None => return Err("etcd_quota: give from 1MiB to 8GiB, or auto".into()),
            };
            return Ok(());
        }
        if key == "snapshots_kept" {
            self.snapshots_kept = value.trim().parse().map_err(|_| "snapshots_kept: give from 0 to 255")?;
            return Ok(());
        }
        let known = self.values().into_keys().collect::<Vec<_>>().join(", ");
        let found = self.spans().into_iter().find(|(name, ..)| *name == key);
        let (_, span, least) = found.ok_or_else(|| {
            format!("there is no setting {key:?}; there are {known}, and those that begin with kubernetes.")
        })?;
        let new: Span = value.parse().map_err(|error| format!("{key}: {error}"))?;
        if new.0.as_millis() < least {
            return Err(format!("{key}: give at least {least}ms"));
        }
        *span = new;
        Ok(())
    }

    /// What an operator asks for: all of it, or an error.
    pub fn changed(mut self, values: &BTreeMap<String, String>) -> Result<Self, String> {
        values.iter().try_for_each(|(key, value)| self.set(key, value))?;
        if self.unhealthy_after.0 < 2 * self.heartbeat_interval.0 {
            return Err("unhealthy_after must be at least twice heartbeat_interval; set both together".into());
        }
        Ok(self)
    }

    /// What a cluster has stored. A setting of a newer version is passed over.
    pub fn stored(values: &BTreeMap<String, String>) -> Self {
        let mut settings = Self::default();
        values.iter().for_each(|(key, value)| drop(settings.set(key, value)));
        settings
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_fault_in_the_cluster_table_names_its_key() {
        let join = format!(
            "[join]\naddresses = ['10.0.0.1']\nca = '{}'\nticket = '{}.{}'\n",
            "1".repeat(64),
            "a".repeat(8),
            "b".repeat(32)
        );
        let fault = |text: &str, roles: &[&str], known: &[&str]| {
            let roles: Vec<_> = roles.iter().map(|role| (*role).to_owned()).collect();
            toml::from_str::<ClusterConfig>(text).unwrap().check(&roles, known).err().map(|error| error.key)
        };
        let known = [CONSENSUS_MEMBER, "web"];
        assert_eq!(
            [fault(&join, &[], &known), fault("[bootstrap]", &["web"], &known), fault("", &[], &[])],
            [None, None, None]
        );
        for (text, roles, key) in [
            (format!("{join}[bootstrap]"), &[][..], "cluster"),
            (join.clone(), &["web"], "roles"),
            (String::new(), &[CONSENSUS_MEMBER], "roles"),
            (join.replace("10.0.0.1", "10.0.0.1:7444"), &[], "cluster.join.addresses"),
            (join.replace("bb'", "'"), &[], "cluster.join.ticket"),
            ("bootstrap.quota = 5".into(), &[], "cluster.bootstrap.quota"),
        ] {
            assert_eq!(fault(&text, roles, &known).as_deref(), Some(key), "{text}");
        }
        assert_eq!(fault("[bootstrap]", &[], &["web"]).as_deref(), Some("cluster"));
    }

    #[test]
    fn labels_follow_the_rules_of_kubernetes() {
        for (key, value, good) in [
            ("rack", "A_1.b", true),
            ("example.org/gpu", "", true),
            ("a/b/c", "", false),
            ("a", "-", false),
            ("", "a", false),
            ("a b", "c", false),
        ] {
            assert_eq!(check_label(key, value).is_ok(), good, "{key}={value}");
        }
    }

    proptest! {
        #[test]
        fn accepted_settings_survive_being_stored(key: prop::sample::Index, value in "[0-9]{0,5}(ms|s|m|x)|DEBUG") {
            let keys: Vec<_> = Settings::default().values().into_keys().collect();
            if let Ok(settings) = Settings::default().changed(&[(key.get(&keys).clone(), value)].into()) {
                prop_assert_eq!(Settings::stored(&settings.values()), settings);
                prop_assert!(settings.unhealthy_after > settings.heartbeat_interval);
            }
        }
    }
}
