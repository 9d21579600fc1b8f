//! Who a client is, and what it may do.
//!
//! The owner gets in whatever the node's clock says. Every method is listed with the access that it needs,
//! and one that is not cannot be called.

use std::collections::BTreeSet;
use std::fmt;

use ashlar_formats::signed::PublicKey;
use ashlar_formats::text::printable;
use time::UtcDateTime;

use crate::identity::Certificate;
use crate::server::Trust;

/// By service, the least access that may call each method.
const METHODS: &[(&str, Access, &[&str])] = &[
    ("Node", Access::ReadOnly, &["GetStatus", "GetLogs", "GetConfig", "GetMetrics", "ListDisks"]),
    ("Node", Access::Admin, &["RestartService", "ShutDown", "TryConfig", "AssessConfig", "ConfirmConfig"]),
    ("Node", Access::Admin, &["Unlock", "Repair", "SettleIdentity", "Reset", "AssessReset"]),
    ("Node", Access::Admin, &["SetSecret", "RemoveSecret"]),
    ("Node", Access::Owner, &["GetRecoveryKey", "Reseal", "GetCoreDump"]),
    ("Node", Access::Admin, &["KeepMirrorDisk", "ScrubMirror"]),
    // These can erase a disk that never was the node's.
    ("Node", Access::Owner, &["AnswerInstaller", "AddMirrorDisk"]),
    ("Node", Access::Admin, &["Revoke"]),
    ("Node", Access::Backup, &["BackUpService"]),
    ("Node", Access::Owner, &["RestoreService"]),
    ("Debug", Access::ReadOnly, &["ListProcesses", "ListSockets"]),
    ("Debug", Access::Owner, &["Run"]),
    ("Update", Access::Admin, &["Start", "Feed", "RollBack", "Unstage"]),
    ("Member", Access::Operator, &["GetMembership"]),
    ("Member", Access::Admin, &["Locate", "Rejoin"]),
    // Whoever chooses a cluster's keys can give the node any role.
    ("Member", Access::Owner, &["PutSnapshot", "Restore", "AssessRestore"]),
    ("Cluster", Access::ReadOnly, &["ListNodes", "ListTickets", "GetSettings", "ListEvents"]),
    ("Cluster", Access::ReadOnly, &["ListBundles", "ListKubeconfigs", "ListSecrets"]),
    ("Cluster", Access::Admin, &["ChangeNode", "AssessNodeChange", "Disrupt", "SetSettings", "Backup"]),
    ("Cluster", Access::Admin, &["CreateTicket", "RevokeTicket", "SetSecret", "RemoveSecret"]),
    ("Cluster", Access::Admin, &["CreateKubeconfig", "RevokeKubeconfig", "PutBundle"]),
    ("Cluster", Access::Admin, &["Revoke"]),
    ("Cluster", Access::Operator, &["FindNode", "Relay"]),
    ("Membership", Access::Member, &["TakeTurn", "ShareRevocations", "GetBeaconCertificate"]),
    ("Membership", Access::Beacon, &["WatchCalls", "AnswerCall"]),
    ("Membership", Access::Applicant, &["Register", "GetCertificate", "GetTime"]),
    ("Membership", Access::Member, &["Ping", "Heartbeat", "WatchAssignment", "GetDirectory"]),
    ("Membership", Access::Member, &["GetKubernetesCredentials", "AskToReset"]),
    ("Peer", Access::Curator, &["GetHeartbeats", "Defragment"]),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    ReadOnly,
    Admin,
    Owner,
    /// It may only fetch the encrypted backups of services.
    Backup,
    /// What no certificate grants, and any of the four above has, whichever nodes it is limited to.
    Operator,
    /// At a curator: a node whose state is locked. It may only be called.
    Beacon,
    /// At a curator: any other key, which may belong to a node that has no valid certificate.
    Applicant,
    /// At a curator: a node with a certificate from the cluster.
    Member,
    Curator,
}

impl Access {
    /// As the organisational unit of a certificate has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::ReadOnly => "read-only",
            Self::Admin => "admin",
            Self::Owner => "owner",
            Self::Backup => "backup",
            Self::Operator => "operator",
            Self::Beacon => "locked node",
            Self::Applicant => "applicant",
            Self::Member => "cluster node",
            Self::Curator => "curator",
        }
    }

    pub(crate) fn is_machine(self) -> bool {
        matches!(self, Self::Applicant | Self::Member | Self::Curator | Self::Beacon)
    }
}

/// How many kinds of [`Access`] an operator can hold. They come first.
pub const OPERATORS: usize = 4;

/// Before the unit of a certificate that is limited to some nodes. A version that knows no limits then grants nothing.
pub(crate) const LIMITED: &str = "limited ";

/// What a server knows of issued certificates that can change while it runs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Gate {
    /// By name. None until that is known, and no issued certificate is let in meanwhile.
    pub revoked: Option<BTreeSet<String>>,
    /// What a limited certificate may call this node.
    pub names: Vec<String>,
}

/// A client that the node accepts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caller {
    pub name: String,
    pub key: PublicKey,
    pub access: Access,
    /// Seconds since 1970.
    pub expires: Option<u64>,
    /// The only nodes that it may operate.
    pub nodes: Option<Vec<String>>,
}

impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.access {
            Access::Owner => f.write_str("the owner"),
            access => write!(f, "{} ({})", self.name, access.name()),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("no client certificate was given; use the owner's key, or a certificate that it issued")]
    NoCertificate,
    #[error(
        "the certificate is not from this node's owner; use the project that the node's image was built in"
    )]
    Foreign,
    #[error(
        "the certificate grants no access that this node knows; issue one with `ashlar node certificate`"
    )]
    NoGrant,
    #[error(
        "the certificate expired at {}, and the node's clock says {}; ask the owner for a new one",
        date(*.at), date(*.now)
    )]
    Expired { at: u64, now: u64 },
    #[error("the certificate is read-only, and this would change the node; use an admin certificate")]
    ReadOnly,
    #[error("the certificate is revoked; ask the owner for one with another name")]
    Revoked,
    #[error("it is not yet known here which certificates are revoked; wait, or use the owner's key")]
    Unready,
    #[error("the certificate is only for the nodes {}", .0.join(", "))]
    OtherNodes(Vec<String>),
    #[error("the certificate may only back services up")]
    BackupOnly,
    #[error("only the owner's key may ask for this; no issued certificate can")]
    OwnerOnly,
    #[error("this call is for a {}, and the certificate is not one's", .0.name())]
    OtherKind(Access),
}

impl From<Refusal> for tonic::Status {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::ReadOnly | Refusal::OwnerOnly | Refusal::OtherNodes(_) | Refusal::BackupOnly => {
                Self::permission_denied(refusal.to_string())
            }
            Refusal::Unready => Self::unavailable(refusal.to_string()),
            _ => Self::unauthenticated(refusal.to_string()),
        }
    }
}

/// Seconds since 1970, as RFC 3339 writes them.
pub fn date(seconds: u64) -> String {
    let time = i64::try_from(seconds).ok().and_then(|seconds| UtcDateTime::from_unix_timestamp(seconds).ok());
    let time = time.unwrap_or(UtcDateTime::MAX);
    format!("{}T{:02}:{:02}:{:02}Z", time.date(), time.hour(), time.minute(), time.second())
}

/// Judges the certificate of a client that has proved to hold its key. [`Caller::may`] judges its expiry.
pub(crate) fn identify(der: Option<&[u8]>, Trust { owners, cluster, .. }: &Trust) -> Result<Caller, Refusal> {
    let certificate = Certificate::parse(der.ok_or(Refusal::NoCertificate)?).ok_or(Refusal::Foreign)?;
    let key = certificate.key().ok_or(Refusal::Foreign)?;
    let name = printable(certificate.name().unwrap_or("unnamed")).into_owned();
    if owners.contains(&key) {
        return Ok(Caller { name, key, access: Access::Owner, expires: None, nodes: None });
    }
    let unit = certificate.unit().unwrap_or_default();
    let (unit, nodes) =
        unit.strip_prefix(LIMITED).map_or((unit, None), |unit| (unit, Some(certificate.hosts())));
    let among = |kinds: [Access; 3]| kinds.into_iter().find(|kind| kind.name() == unit);
    let granted = match cluster {
        _ if owners.iter().any(|owner| certificate.is_signed_by(*owner)) => {
            among([Access::ReadOnly, Access::Admin, Access::Backup])
        }
        Some(authority) if certificate.is_signed_by(*authority) => {
            among([Access::Member, Access::Curator, Access::Beacon])
        }
        Some(_) => return Ok(Caller { name, key, access: Access::Applicant, expires: None, nodes: None }),
        None => return Err(Refusal::Foreign),
    };
    let expires = certificate.0.validity().not_after.timestamp().try_into().unwrap_or(0);
    Ok(Caller { name, key, access: granted.ok_or(Refusal::NoGrant)?, expires: Some(expires), nodes })
}

/// The least access that may call the method at this HTTP path. None if there is no such method.
pub(crate) fn needed(path: &str) -> Option<Access> {
    let (service, method) = path.strip_prefix("/ashlar.v1.")?.split_once('/')?;
    METHODS
        .iter()
        .find(|(listed, _, methods)| *listed == service && methods.contains(&method))
        .map(|(_, access, _)| *access)
}

impl Caller {
    /// Whether its certificate still counts at all.
    pub(crate) fn stands(&self, gate: &Gate, now: u64) -> Result<(), Refusal> {
        match (self.expires, &gate.revoked) {
            (Some(at), _) if at < now => Err(Refusal::Expired { at, now }),
            _ if self.access == Access::Owner || self.access.is_machine() => Ok(()),
            (_, None) => Err(Refusal::Unready),
            (_, Some(revoked)) if revoked.contains(&self.name) => Err(Refusal::Revoked),
            _ => Ok(()),
        }
    }

    pub(crate) fn may(&self, needed: Access, gate: &Gate, now: u64) -> Result<(), Refusal> {
        self.stands(gate, now)?;
        let is_here = |node: &String| gate.names.iter().any(|name| name.eq_ignore_ascii_case(node));
        if let Some(nodes) =
            self.nodes.as_ref().filter(|nodes| needed != Access::Operator && !nodes.iter().any(is_here))
        {
            return Err(Refusal::OtherNodes(nodes.clone()));
        }
        match (self.access, needed) {
            (held, needed) if held == needed => Ok(()),
            (Access::Member, Access::Beacon) => Ok(()),
            (_, needed) if needed.is_machine() => Err(Refusal::OtherKind(needed)),
            (held, _) if held.is_machine() => Err(Refusal::Foreign),
            (Access::Owner, _) | (_, Access::Operator) => Ok(()),
            (_, Access::Owner) => Err(Refusal::OwnerOnly),
            (Access::Admin, _) => Ok(()),
            (Access::Backup, _) => Err(Refusal::BackupOnly),
            _ => Err(Refusal::ReadOnly),
        }
    }
}

#[cfg(test)]
mod tests {
    use ed25519_dalek::SigningKey;
    use proptest::prelude::*;
    use tokio::sync::watch;

    use super::*;
    use crate::identity::{Grant, Identity, issue, issue_for};

    const EXPIRY: u64 = 2_000_000_000;

    fn key(seed: u8) -> SigningKey {
        SigningKey::from_bytes(&[seed; 32])
    }

    fn issued(by: u8, access: Access) -> Vec<u8> {
        let pem = issue(&key(by), &Grant { name: "ci", access, expires: EXPIRY }).unwrap();
        Identity::from_pem(&pem).unwrap().0.cert[0].to_vec()
    }

    fn judge(der: &[u8], method: &str, now: u64) -> Result<(), Refusal> {
        let owners = [(&key(1)).into(), (&key(2)).into()];
        let gate = Gate { revoked: Some(["gone".into()].into()), names: vec!["North".into()] };
        let trust = Trust { owners: owners.into(), cluster: None, gate: watch::channel(Gate::default()).1 };
        identify(Some(der), &trust)?.may(needed(&format!("/ashlar.v1.Node/{method}")).unwrap(), &gate, now)
    }

    #[test]
    fn a_certificate_counts_only_on_its_nodes_and_until_it_is_revoked() {
        let judge = |name, nodes: &[&str]| {
            let nodes = Vec::from_iter(nodes.iter().map(ToString::to_string));
            let grant = Grant { name, access: Access::Admin, expires: EXPIRY };
            let pem = issue_for(&key(1), &grant, &nodes).unwrap();
            judge(&Identity::from_pem(&pem).unwrap().0.cert[0], "GetStatus", 0)
        };
        assert_eq!(judge("ci", &["south", "north"]), Ok(()));
        assert_eq!(judge("ci", &["south"]), Err(Refusal::OtherNodes(vec!["south".into()])));
        assert_eq!(judge("gone", &[]), Err(Refusal::Revoked));
    }

    #[test]
    fn the_owner_gets_in_whatever_the_clock_says() {
        let owner = Identity::owner(&key(2)).unwrap();
        for now in [0, 946_684_800, u64::MAX] {
            assert_eq!(judge(&owner.0.cert[0], "GetRecoveryKey", now), Ok(()));
        }
    }

    #[test]
    fn a_certificate_allows_what_it_grants_until_it_expires() {
        use Access::*;
        for (by, access, method, now, verdict) in [
            (1, ReadOnly, "GetStatus", 0, Ok(())),
            (2, Admin, "Reset", EXPIRY, Ok(())),
            (1, ReadOnly, "Reset", 0, Err(Refusal::ReadOnly)),
            (1, Admin, "GetRecoveryKey", 0, Err(Refusal::OwnerOnly)),
            (1, Admin, "AnswerInstaller", 0, Err(Refusal::OwnerOnly)),
            (1, Admin, "GetStatus", EXPIRY + 1, Err(Refusal::Expired { at: EXPIRY, now: EXPIRY + 1 })),
            (1, Backup, "BackUpService", 0, Ok(())),
            (1, Admin, "BackUpService", 0, Ok(())),
            (1, ReadOnly, "BackUpService", 0, Err(Refusal::ReadOnly)),
            (1, Backup, "GetStatus", 0, Err(Refusal::BackupOnly)),
            (1, Backup, "RestoreService", 0, Err(Refusal::OwnerOnly)),
            (1, Operator, "GetStatus", 0, Err(Refusal::NoGrant)),
            (1, Owner, "GetStatus", 0, Err(Refusal::NoGrant)),
            (3, Admin, "GetStatus", 0, Err(Refusal::Foreign)),
        ] {
            assert_eq!(judge(&issued(by, access), method, now), verdict, "{access:?} {method}");
        }
    }

    #[test]
    fn every_rpc_is_listed_once_with_the_access_that_it_needs() {
        let mut defined = Vec::new();
        for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/proto/ashlar/v1")).unwrap() {
            let (text, mut service) = (std::fs::read_to_string(file.unwrap().path()).unwrap(), "");
            for line in text.lines() {
                match line.trim().split([' ', '(']).collect::<Vec<_>>()[..] {
                    ["service", name, ..] => service = name,
                    ["rpc", method, ..] => defined.push(format!("/ashlar.v1.{service}/{method}")),
                    _ => {}
                }
            }
        }
        for path in &defined {
            assert!(
                needed(path).is_some(),
                "{path} has no access; add it to METHODS, at the least that is safe"
            );
        }
        assert_eq!(METHODS.iter().map(|(.., methods)| methods.len()).sum::<usize>(), defined.len());
        assert_eq!(needed("/ashlar.v1.Node/NotYetInvented"), None);
    }

    #[test]
    fn dates_are_utc() {
        assert_eq!(date(EXPIRY), "2033-05-18T03:33:20Z");
    }

    proptest! {
        #[test]
        fn a_changed_byte_never_grants_more(at: prop::sample::Index, flip in 1..=255u8) {
            let mut der = issued(1, Access::ReadOnly);
            *at.get_mut(&mut der) ^= flip;
            prop_assert!(judge(&der, "Reset", 0).is_err());
            prop_assert!(judge(&der, "GetStatus", EXPIRY + 1).is_err());
        }
    }
}
