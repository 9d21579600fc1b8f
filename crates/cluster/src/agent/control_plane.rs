//! The services of the role `consensus-member`: etcd, and the curator beside it.
//!
//! They follow from the node's seat and never from an address or from who else is a member, so nothing that
//! changes in a running cluster restarts them. Both run unprivileged, with keys of their own.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs, io};

use anyhow::{Context, Result};
use ashlar_api::authority::{Authority, ETCD_ROOT};
use ashlar_api::prost::Message;
use ashlar_api::v1::{Assignment, Charter, NodeRecord, NodeState, SavedMembership, Seat};
use ashlar_disk::files::replace_private;
use ashlar_formats::cluster::{CONSENSUS_MEMBER, CURATOR_PORT, node_id};
use ashlar_formats::image::{ROLE_MANAGER_PATH, Trust};
use ashlar_formats::service::{Health, LAST_TO_BE_KILLED, Role, ServiceSpec};
use ashlar_formats::signed::PublicKey;
use ed25519_dalek::SigningKey;
use sha2::{Digest, Sha256};

use crate::curator::{CONFIG_VARIABLE, Config};
use crate::etcd::{self, CLIENT_PORT, PEER_PORT, peer_url};

/// Its state folder, which is where it starts.
pub const ETCD_FOLDER: &str = "/var/lib/services/etcd";
pub const DATA_PREFIX: &str = "member-";
/// Before the name of data that a restore has replaced.
pub const SET_ASIDE: &str = "set-aside-";
const RESTORED: &str = "--initial-cluster-token=restored-";
/// The quota that the cluster was founded with.
const QUOTA_VARIABLE: &str = "ASHLAR_QUOTA";
/// Variables, and the files that the launcher makes of them.
const PEM_FILES: [(&str, &str); 3] =
    [("ASHLAR_CA", "ca.pem"), ("ASHLAR_CERTIFICATE", "certificate.pem"), ("ASHLAR_KEY", "key.pem")];

pub fn derived(key: &SigningKey, purpose: &str) -> SigningKey {
    SigningKey::from_bytes(
        &Sha256::new()
            .chain_update("ashlar key for ")
            .chain_update(purpose)
            .chain_update(key.to_bytes())
            .finalize()
            .into(),
    )
}

/// `listen` is where the node's own API listens. On a real node that is every address.
pub fn role(
    key: &SigningKey,
    assignment: &Assignment,
    trust: &Trust,
    listen: IpAddr,
) -> Result<Option<Role>> {
    let (Some(seat), Some(charter)) = (&assignment.seat, &assignment.charter) else { return Ok(None) };
    let (id, etcd_key) = (node_id(&key.into()), derived(key, etcd::SERVICE));
    let clients = SocketAddr::new(
        if listen.is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { listen },
        CLIENT_PORT,
    );
    let files = Authority::from_secret(&charter.etcd_authority_key)?.etcd(&etcd_key, &id)?;
    let pems = PEM_FILES.into_iter().zip([files.authority, files.certificate, files.key]);
    let service = |arguments: Vec<String>, env: BTreeMap<String, String>, port| ServiceSpec {
        command: [vec![ROLE_MANAGER_PATH.into()], arguments].concat(),
        env,
        // Listening is all that a node can see to by itself. Quorum is the cluster's health, not the node's.
        health: Some(Health { tcp: Some(port), ..Health::default() }),
        oom_score_adjust: Some(LAST_TO_BE_KILLED),
        ..ServiceSpec::default()
    };
    let arguments =
        [vec![etcd::SERVICE.into(), "/usr/bin/etcd".into()], etcd_flags(&id, seat, charter, listen, clients)]
            .concat();
    let env = pems.map(|((variable, _), pem)| (variable.into(), pem)).chain(super::restore::variables(seat));
    let mut etcd = service(arguments, env.collect(), PEER_PORT);
    etcd.env.insert(QUOTA_VARIABLE.into(), charter.quota.to_string());

    let founder = (seat.member_id == 0).then(|| NodeRecord {
        id: id.clone(),
        key: PublicKey::from(key).0.into(),
        state: NodeState::Approved.into(),
        roles: seat.first_roles.clone(),
        seat: Some(seat.clone()),
        ..NodeRecord::default()
    });
    let config = Config {
        id,
        key: derived(key, "curator").to_bytes(),
        charter: charter.encode_to_vec(),
        owners: trust.owner.clone(),
        revoked: trust.revoked.clone(),
        recovery: trust.recovery.clone(),
        listen,
        etcd: clients,
        etcd_key: (&etcd_key).into(),
        founder: founder.map(|founder| founder.encode_to_vec()),
    };
    let curator = service(
        vec!["curator".into()],
        [(CONFIG_VARIABLE.into(), serde_json::to_string(&config)?)].into(),
        CURATOR_PORT,
    );
    Ok(Some(Role { services: [(etcd::SERVICE.into(), etcd), ("curator".into(), curator)].into() }))
}

fn data_folder(seat: &Seat) -> String {
    match seat.restore {
        0 => format!("{DATA_PREFIX}{:x}", seat.member_id),
        restore => format!("{DATA_PREFIX}restored-{restore:x}"),
    }
}

fn etcd_flags(id: &str, seat: &Seat, charter: &Charter, listen: IpAddr, clients: SocketAddr) -> Vec<String> {
    let members: Vec<_> =
        seat.first_members.iter().map(|member| format!("{member}={}", peer_url(member))).collect();
    // Go takes this one to mean both families.
    let peers = SocketAddr::new(
        if listen.is_unspecified() { Ipv4Addr::UNSPECIFIED.into() } else { listen },
        PEER_PORT,
    );
    let mut flags = vec![
        format!("--name={id}"),
        // A node that gets a seat anew must never start from what it held on an earlier one.
        format!("--data-dir={}", data_folder(seat)),
        format!("--initial-cluster={}", members.join(",")),
        format!("--initial-cluster-state={}", if seat.member_id == 0 { "new" } else { "existing" }),
        format!("--initial-advertise-peer-urls={}", peer_url(id)),
        format!("--listen-peer-urls=https://{peers}"),
        format!("--listen-client-urls=https://{clients}"),
        format!("--advertise-client-urls=https://{clients}"),
        format!("--election-timeout={}", charter.election_timeout_ms),
        format!("--heartbeat-interval={}", charter.election_timeout_ms / 10),
        // With no listener of its own for HTTP, etcd serves gRPC through Go's HTTP server, at a far higher cost.
        "--listen-client-http-urls=unixs://http:0".into(),
        // A peer is known by its certificate. Where it calls from is no longer what the others last heard.
        "--experimental-peer-skip-client-san-verification".into(),
        // Kubernetes has a certificate from the same authority.
        format!("--peer-cert-allowed-cn={ETCD_ROOT}"),
        // An API server's caches learn from these that nothing of theirs has changed.
        "--experimental-watch-progress-notify-interval=5s".into(),
        "--enable-grpc-gateway=false".into(),
        "--snapshot-count=10000".into(),
        "--log-level=error".into(),
    ];
    if seat.restore != 0 {
        // It gives etcd another cluster id, so that members from before cannot talk to it.
        flags.push(format!("{RESTORED}{:x}", seat.restore));
    }
    for side in ["", "peer-"] {
        let [ca, certificate, key] = PEM_FILES.map(|(_, file)| file);
        flags.extend([format!("--{side}trusted-ca-file={ca}"), format!("--{side}cert-file={certificate}")]);
        flags.extend([format!("--{side}key-file={key}"), format!("--{side}client-cert-auth")]);
    }
    flags
}

/// Runs as etcd's user, in its folder: puts its keys in files, and becomes etcd.
pub fn launch_etcd(arguments: &[String]) -> Result<Infallible> {
    let (program, flags) = arguments.split_first().context("only the role manager starts etcd")?;
    if flags.iter().any(|flag| flag.starts_with(RESTORED)) {
        super::restore::make_data(program, flags)?;
    }
    let mut etcd = Command::new(program);
    for (variable, file) in PEM_FILES {
        let (pem, path) = (
            env::var(variable).ok().with_context(|| format!("{variable} is not set"))?,
            env::current_dir()?.join(file),
        );
        if fs::read_to_string(&path).ok().as_ref() != Some(&pem) {
            replace_private(&path, pem.as_bytes())
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        etcd.env_remove(variable);
    }
    let limit = etcd::quota::file_limit(Path::new("."), env::var(QUOTA_VARIABLE)?.parse()?)?;
    Err(etcd.arg(format!("--quota-backend-bytes={limit}")).args(flags).exec())
        .with_context(|| format!("cannot start {program}"))
}

/// Notes that a restore is taking the node's seat, so that its data is set aside instead of deleted.
pub fn mark_replaced(saved: &mut SavedMembership, new: Option<&Seat>) {
    let Some(Assignment { seat: Some(old), charter, .. }) = &saved.assignment else { return };
    if new.is_none_or(|new| data_folder(new) != data_folder(old)) {
        saved.replaced.push(data_folder(old));
        saved.replaced_charter = charter.clone();
    }
}

/// Clears away what etcd has stored for any seat but the node's; with none, its keys too. Says whether it deleted data.
pub fn delete_old_data(folder: &Path, saved: &SavedMembership) -> io::Result<bool> {
    let seat = saved.assignment.as_ref().and_then(|assignment| assignment.seat.as_ref());
    let kept = seat.map(data_folder);
    // A restore may be about to read it.
    if seat.is_some_and(|seat| seat.restore != 0 && !folder.join(data_folder(seat)).exists()) {
        return Ok(false);
    }
    let mut deleted = false;
    for entry in fs::read_dir(folder).into_iter().flatten() {
        let (path, name) =
            entry.map(|entry| (entry.path(), entry.file_name().to_string_lossy().into_owned()))?;
        let is_old = name.starts_with(DATA_PREFIX) && Some(&name) != kept.as_ref();
        if is_old && saved.replaced.contains(&name) {
            fs::rename(path, folder.join(format!("{SET_ASIDE}{name}")))?;
            log::warn!("a restore has replaced this node's etcd data, which is set aside");
        } else if is_old || (saved.deleted && name.starts_with(SET_ASIDE)) {
            fs::remove_dir_all(path)?;
            deleted = true;
        } else if seat.is_none() && PEM_FILES.iter().any(|(_, file)| *file == name) {
            fs::remove_file(path)?;
        }
    }
    Ok(deleted)
}

/// The roles to run. The seat decides on this one, not the operator's request: etcd may still need its vote.
pub fn roles_to_run(assignment: &Assignment) -> Vec<String> {
    let others = assignment.roles.iter().filter(|role| *role != CONSENSUS_MEMBER).cloned();
    assignment.seat.iter().map(|_| CONSENSUS_MEMBER.to_owned()).chain(others).collect()
}

#[cfg(test)]
mod tests {
    use ashlar_api::v1::Entry;

    use super::*;

    #[test]
    fn nothing_that_changes_in_a_running_cluster_restarts_etcd() {
        let key = SigningKey::from_bytes(&[1; 32]);
        let charter = Some(Charter {
            authority_key: vec![2; 32],
            etcd_authority_key: vec![3; 32],
            election_timeout_ms: 1000,
            quota: 1,
            ..Charter::default()
        });
        for member_id in [0, 7] {
            let seat = Some(Seat { member_id, voter: member_id == 0, ..Seat::default() });
            let mut assignment = Assignment { seat, charter: charter.clone(), ..Assignment::default() };
            let services = |assignment: &Assignment| {
                role(&key, assignment, &Trust::default(), Ipv4Addr::UNSPECIFIED.into())
                    .unwrap()
                    .unwrap()
                    .services
            };
            let before = services(&assignment);
            ashlar_formats::service::check(&before).unwrap();
            assignment.seat.as_mut().unwrap().voter = true;
            (assignment.roles, assignment.curators) = (vec!["web".into()], vec![Entry::default()]);
            assert_eq!(services(&assignment), before);
            assert!(
                !format!("{before:?}").contains(&hex::encode(key.to_bytes())),
                "the node's own key stays with the role manager"
            );
        }
    }
}
