//! Puts how a mirror stands into the status, in words that say which disk to pull.

use ashlar_formats::storage::{HalfState, MirrorDisk, MirrorState, MirrorStatus};

use super::array::Activity;
use super::half::{Half, Obstacle};
use super::running::Look;
use crate::node::Node;

/// What `ashlar node mirror add` needs to know which mirror is meant.
fn option(volume: Option<&str>) -> String {
    volume.map_or(String::new(), |name| format!(" --disk {name}"))
}

/// `known` are the disks that it had when it last had two.
pub fn of_running(volume: Option<&str>, look: &Look, known: &[MirrorDisk]) -> MirrorStatus {
    let member = |(half, is_in_sync): &(Half, bool)| match is_in_sync {
        true => MirrorDisk::new(&half.disk, HalfState::InSync),
        false if look.members.len() < 2 => MirrorDisk::new(&half.disk, HalfState::Failed),
        false => MirrorDisk::new(&half.disk, HalfState::Syncing),
    };
    let members = look.members.iter().map(member).collect();
    let outsider =
        look.outsiders.last().map(|it| (MirrorDisk::new(&it.half.disk, it.state), it.why.as_str()));
    describe(volume, members, outsider, known, look.activity)
}

fn describe(
    volume: Option<&str>,
    mut disks: Vec<MirrorDisk>,
    outsider: Option<(MirrorDisk, &str)>,
    known: &[MirrorDisk],
    activity: Activity,
) -> MirrorStatus {
    let [only] = &disks[..] else {
        let is_whole = disks.iter().all(|disk| disk.state == HalfState::InSync);
        let (state, percent, scrub_percent) = match activity {
            Activity::Copying(percent) => (MirrorState::Syncing, Some(percent), None),
            _ if !is_whole => (MirrorState::Syncing, Some(0), None),
            Activity::Checking(percent) => (MirrorState::Synced, None, Some(percent)),
            Activity::Idle => (MirrorState::Synced, None, None),
        };
        return MirrorStatus { state, disks, percent, scrub_percent, ..MirrorStatus::default() };
    };
    let add = format!("`ashlar node mirror add DISK{}`", option(volume));
    let missing = known.iter().find(|disk| disk.serial.is_some() && disk.serial != only.serial);
    let (other, cause) = match (outsider, missing) {
        (Some((other, _)), _) if other.state == HalfState::Diverged => {
            let cause = format!(
                "{other} has run without {only}, so it is neither used nor overwritten; `ashlar node mirror keep {}` \
                 overwrites it, and after a reboot you can keep either",
                only.label()
            );
            (Some(other), cause)
        }
        (Some((other, why)), _) => {
            let cause = format!("{other} has failed ({why}); pull it, leave {only} in, and run {add}");
            (Some(other), cause)
        }
        (None, Some(other)) => {
            let cause = format!("{other} is missing; replace it, leave {only} in, and run {add}");
            (Some(MirrorDisk { state: HalfState::Missing, ..other.clone() }), cause)
        }
        (None, None) => (None, format!("it has only {only}; leave that in, and run {add}")),
    };
    disks.extend(other);
    MirrorStatus { disks, cause: Some(cause), ..MirrorStatus::default() }
}

pub fn of_stopped(halves: &[Half], obstacle: &Obstacle) -> MirrorStatus {
    let disks =
        |halves: &[Half], state| Vec::from_iter(halves.iter().map(|it| MirrorDisk::new(&it.disk, state)));
    let (disks, cause) = match obstacle {
        Obstacle::Diverged(halves) => {
            let disks = disks(halves, HalfState::Diverged);
            let names = Vec::from_iter(disks.iter().map(MirrorDisk::to_string)).join(" and ");
            let cause = format!(
                "the mirror's disks, {names}, have each run alone, and neither is touched; `ashlar node mirror keep \
                 DISK` keeps one and overwrites the other"
            );
            (disks, cause)
        }
        Obstacle::Outdated(half) => {
            let disk = MirrorDisk::new(&half.disk, HalfState::Failed);
            let cause = format!(
                "the mirror's disk with the newest data is missing, and {disk} has older data; put the other back and \
                 reboot, or run `ashlar node mirror keep {}` to go on from the older",
                disk.label()
            );
            (vec![disk], cause)
        }
        Obstacle::Incomplete => {
            let cause = "no disk of the mirror holds a whole copy; put the other back, and reboot";
            (disks(halves, HalfState::Failed), cause.into())
        }
    };
    MirrorStatus { disks, cause: Some(cause), ..MirrorStatus::default() }
}

/// None takes a data disk's mirror out of the status.
pub fn show(node: &Node, volume: Option<&str>, mirror: Option<MirrorStatus>) {
    let (part, subject) = match volume {
        Some(name) => (format!("mirror {name}"), format!("the mirror of the disk {name}")),
        None => ("mirror".into(), "the system disk's mirror".to_owned()),
    };
    let before = node.status.borrow().storage.mirror_of(volume).map(|old| (old.state, old.cause.clone()));
    let warning = mirror.as_ref().and_then(|now| match (&now.cause, &now.last_scrub) {
        (Some(cause), _) => Some(format!("{subject} is degraded: {cause}")),
        (None, Some(scrub)) if !scrub.findings.is_empty() => {
            Some(format!("the last scrub of {subject} found that {}", scrub.findings.join("; ")))
        }
        _ => None,
    });
    match mirror.as_ref().filter(|now| before != Some((now.state, now.cause.clone()))) {
        Some(MirrorStatus { cause: Some(cause), .. }) => log::warn!("{subject} is degraded: {cause}"),
        Some(now) => log::info!("{subject} is {}", now.state),
        None => {}
    }
    node.warn(&part, warning);
    node.update(|status| match (volume, mirror) {
        (None, mirror) => status.storage.mirror = mirror,
        (Some(name), Some(mirror)) => drop(status.storage.disk_mirrors.insert(name.into(), mirror)),
        (Some(name), None) => drop(status.storage.disk_mirrors.remove(name)),
    });
}

#[test]
fn the_status_names_the_disk_to_pull() {
    use HalfState::{Diverged, Failed, InSync, Syncing};
    let disk =
        |serial: &str, state| MirrorDisk { serial: Some(serial.into()), state, ..MirrorDisk::default() };
    let (a, both) = (disk("A", InSync), [disk("A", InSync), disk("B", InSync)]);
    for (disks, outsider, known, activity, expected) in [
        (both.to_vec(), None, &both[..], Activity::Checking(5), "synced: serial A in sync, serial B in sync"),
        (both.to_vec(), None, &both, Activity::Copying(5), "syncing 5%"),
        (vec![a.clone(), disk("C", Syncing)], None, &both, Activity::Idle, "syncing 0%"),
        (
            vec![a.clone()],
            None,
            &both,
            Activity::Copying(5),
            "serial B is missing; replace it, leave serial A in",
        ),
        (vec![a.clone()], None, &[], Activity::Idle, "it has only serial A"),
        (vec![a.clone()], Some(Failed), &both, Activity::Idle, "serial C has failed (why); pull it"),
        (vec![a.clone()], Some(Diverged), &both, Activity::Idle, "`ashlar node mirror keep A` overwrites it"),
    ] {
        let status = describe(None, disks, outsider.map(|state| (disk("C", state), "why")), known, activity);
        assert_eq!(status.cause.is_some(), status.state == MirrorState::Degraded);
        let said = format!("{status} {:?}", status.cause);
        assert!(said.contains(expected), "{said}");
    }
}
