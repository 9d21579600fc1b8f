//! Makes this node the only member of its cluster's etcd, from a snapshot or from its own data.
//!
//! Like founding, it only writes down an assignment, whose seat has a number drawn for this restore. Etcd's
//! launcher then makes the data, and the curator takes every other seat out of the records, once.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use ashlar_api::authority::Authority;
use ashlar_api::identity::generate_key;
use ashlar_api::v1::{Assignment, Entry, RejoinOrder, RestoreOrder, Seat, SnapshotPiece};
use ashlar_formats::cluster::{CONSENSUS_MEMBER, KUBERNETES_CONTROLLER};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::consensus::DATA_PREFIX;
use super::{Agent, DISK_LIMIT};

const UPLOAD: &str = "snapshot.new";
const SNAPSHOT: &str = "snapshot.db";
const DRAFT: &str = "restoring";
/// Kubernetes's watchers may have seen revisions that the snapshot has not. This makes them all list anew.
const REVISION_GAP: &str = "1000000000";

fn check_may_restore(agent: &Agent) -> Result<()> {
    ensure!(
        !agent.link.is_up(),
        "this node's cluster is serving; a restore is for one that has lost its quorum for good"
    );
    let can_vote = agent.report.borrow().available_roles.iter().any(|role| role == CONSENSUS_MEMBER);
    ensure!(can_vote, "a node without a disk cannot be a consensus member; install it first");
    Ok(())
}

/// `folder` is etcd's, and so nothing in it is followed.
pub async fn put_snapshot(
    agent: &Agent,
    folder: PathBuf,
    SnapshotPiece { offset, data }: SnapshotPiece,
) -> Result<()> {
    check_may_restore(agent)?;
    let write = move || {
        folder.parent().map_or(Ok(()), fs::create_dir_all)?;
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        if offset == 0 {
            let _ = fs::remove_file(folder.join(UPLOAD));
        }
        let flags = (rustix::fs::OFlags::NOFOLLOW | rustix::fs::OFlags::NONBLOCK).bits().cast_signed();
        let file = File::options()
            .write(true)
            .create_new(offset == 0)
            .mode(0o644)
            .custom_flags(flags)
            .open(folder.join(UPLOAD))?;
        ensure!(file.metadata()?.len() == offset, "another restore is under way");
        Ok(file.write_all_at(&data, offset).and_then(|()| file.sync_data())?)
    };
    timeout(DISK_LIMIT, spawn_blocking(write)).await??.context("cannot store the snapshot")
}

pub async fn restore(agent: &Agent, folder: PathBuf, order: RestoreOrder) -> Result<()> {
    check_may_restore(agent)?;
    let saved = agent.saved.borrow().as_deref().cloned().unwrap_or_default();
    let (old, is_from_backup) = (saved.assignment.unwrap_or_default(), order.charter.is_some());
    let own = old.charter.clone().filter(|_| old.seat.as_ref().is_some_and(|seat| seat.voter));
    let charter =
        order.charter.or(own).context("this node is no consensus member; name one, or give a backup")?;
    let authority = Authority::from_secret(&charter.authority_key)?.public_key().0;
    ensure!(
        saved.authority.is_empty() || saved.authority == authority,
        "this node is in another cluster; reset it first"
    );
    let place = move || {
        if is_from_backup {
            ensure!(
                fs::metadata(folder.join(UPLOAD))?.len() == order.size,
                "the snapshot has not all arrived"
            );
            fs::rename(folder.join(UPLOAD), folder.join(SNAPSHOT))?;
        } else {
            let _ = fs::remove_file(folder.join(SNAPSHOT));
        }
        Ok(File::open(folder)?.sync_all()?)
    };
    timeout(DISK_LIMIT, spawn_blocking(place)).await???;

    let offered = agent.report.borrow().available_roles.clone();
    let mut roles = old.roles.clone();
    roles.extend(
        offered.into_iter().filter(|role| [CONSENSUS_MEMBER, KUBERNETES_CONTROLLER].contains(&&**role)),
    );
    roles.sort();
    roles.dedup();
    let restore =
        generate_key()?.to_bytes().iter().take(8).fold(1, |number, byte| number << 7 | u64::from(*byte));
    let seat = Seat {
        member_id: 0,
        first_members: vec![agent.id.clone()],
        voter: true,
        first_roles: roles.clone(),
        restore,
    };
    let curators = vec![Entry { id: agent.id.clone(), ..Entry::default() }];
    let assignment =
        Assignment { roles, seat: Some(seat), charter: Some(charter), curators, wipe: false, ..old };
    agent.save(|saved| (saved.authority, saved.assignment) = (authority.into(), Some(assignment))).await?;
    log::warn!("restoring the cluster, with this node as its only consensus member");
    Ok(())
}

/// A curator must still prove that it is of this node's cluster, so the operator's word adds no trust.
pub async fn rejoin(agent: &Agent, RejoinOrder { authority, curators }: RejoinOrder) -> Result<()> {
    ensure!(
        agent.saved.borrow().as_ref().is_some_and(|saved| saved.authority == authority),
        "it is not in this cluster"
    );
    let add = |saved: &mut ashlar_api::v1::SavedMembership| {
        let known = &mut saved.assignment.get_or_insert_default().curators;
        known.retain(|entry| curators.iter().all(|new| new.id != entry.id));
        known.extend(curators);
    };
    agent.save(add).await
}

/// Runs as etcd's user, in its folder, with its flags. Makes its data, unless that has been done.
pub fn make_data(etcd: &str, flags: &[String]) -> Result<()> {
    let data = flags
        .iter()
        .find_map(|flag| flag.strip_prefix("--data-dir="))
        .context("etcd has no folder for its data")?;
    if !Path::new(data).exists() {
        let own = fs::read_dir(".")?
            .flatten()
            .filter(|it| it.file_name().to_string_lossy().starts_with(DATA_PREFIX));
        let own = own
            .map(|entry| entry.path().join("member/snap/db"))
            .max_by_key(|db| db.metadata().and_then(|it| it.modified()).ok());
        let is_from_backup = Path::new(SNAPSHOT).exists();
        let source =
            if is_from_backup { SNAPSHOT.into() } else { own.context("there is nothing to restore from")? };
        let _ = fs::remove_dir_all(DRAFT);
        let shared =
            ["--name=", "--initial-cluster=", "--initial-cluster-token=", "--initial-advertise-peer-urls="];
        let status = Command::new(Path::new(etcd).with_file_name("etcdutl"))
            .args([
                "snapshot",
                "restore",
                "--data-dir",
                DRAFT,
                "--bump-revision",
                REVISION_GAP,
                "--mark-compacted",
            ])
            .arg(format!("--skip-hash-check={}", !is_from_backup))
            .args(flags.iter().filter(|flag| shared.iter().any(|start| flag.starts_with(start))))
            .arg(source)
            .status()
            .context("cannot start etcdutl")?;
        ensure!(status.success(), "the snapshot cannot be restored; the cause is above");
        let here = File::open(".")?;
        rustix::fs::syncfs(&here)?;
        fs::rename(DRAFT, data)?;
        here.sync_all()?;
    }
    let _ = fs::remove_file(SNAPSHOT);
    Ok(())
}
