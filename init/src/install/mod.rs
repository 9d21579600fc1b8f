//! The installer: puts the running image on a disk, and starts that disk.
//!
//! ```text
//! survey the disks → choice (or ask) → kit → preflight → write → boot_entry → reboot
//! ```
//!
//! Nothing is remembered between runs but what the disks and the firmware hold, so a run that is cut off, or
//! fails, is simply made again.

mod boot_entry;
mod choice;
mod enrol;
mod keyboard;
mod kit;
mod preflight;
pub mod remote;
mod survey;
mod write;

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ashlar_formats::control::Power;
use ashlar_formats::disk::DiskInfo;
use ashlar_formats::image::ESP_NODE_CONFIG;
use ashlar_formats::install::{ESP_RECORD, RECORD_FORMAT, Record};
use ashlar_formats::netboot::Stage;
use rustix::fs::OFlags;
use tokio::time::{Instant, sleep_until, timeout};

use self::boot_entry::Menu;
pub use self::boot_entry::{boot_next_from, enter_in_firmware};
use self::choice::{Action, Disk, Doubt, Wishes};
use self::keyboard::Keyboard;
use self::kit::Kit;
use crate::node::{Node, Origin};
use crate::{config, console, devices, storage, task};

const PART: &str = "install";
/// The disks are taken to be all there once none has appeared for this long. USB disks take over a second.
const QUIET: Duration = Duration::from_secs(3);
const SETTLE_LIMIT: Duration = Duration::from_secs(300);
/// How long a disk that the firmware's entry or the config names may be late.
const PATIENCE: Duration = Duration::from_secs(20);
/// How long a person has to agree to weak storage. No one may be there, and the installed node can be told later.
const CONSENT_TIME: Duration = Duration::from_secs(60);
const FIRMWARE_LIMIT: Duration = Duration::from_secs(120);
/// The root may be on a management controller's virtual CD, far away.
const WRITE_LIMIT: Duration = Duration::from_secs(6 * 3600);

fn say(line: &str) {
    console::say(&format!("ashlar: installer: {line}"));
    remote::note(line);
}

async fn report(node: &Node, stage: Stage, line: &str) {
    say(line);
    if let Origin::Network(session) = &node.origin {
        session.report(stage, line).await;
    }
}

pub async fn run(node: Arc<Node>) -> Result<()> {
    if !node.is_installing() {
        return Ok(());
    }
    let outcome = install_and_restart(&node).await;
    match &outcome {
        Ok(()) => node.recover(PART),
        Err(error) => node.fail(PART, &format!("{error:#}")),
    }
    outcome
}

/// Enrols the Secure Boot keys if that is due, and begins the restart that turns them on. It comes before the roles,
/// and on a disk before storage, which must not be sealed to a boot that is only there for this.
pub async fn enrol_first(node: &Arc<Node>) {
    let (mut power, enrolling) = (node.power.subscribe(), node.clone());
    let outcome = tokio::select! {
        outcome = task::contained(async move { enrol::if_wanted(&enrolling).await }) => outcome,
        _ = power.wait_for(Option::is_some) => return,
    };
    match outcome {
        Ok(false) => {}
        Ok(true) => {
            report(node, Stage::Enrolling, "the Secure Boot keys are enrolled; restarting").await;
            node.shut_down(Power::Reboot);
        }
        Err(error) => {
            let warning = format!("the Secure Boot keys are not enrolled: {error:#}");
            log::warn!("{warning}");
            node.warn("enrolment", Some(warning));
        }
    }
}

async fn install_and_restart(node: &Arc<Node>) -> Result<()> {
    if node.power.borrow().is_some() {
        return Ok(());
    }
    preflight::require_uefi()?;
    let menu = task::blocking("reading the firmware's boot entries", FIRMWARE_LIMIT, Menu::read).await?;
    let disks = act(node, &menu).await?;
    let (name, disk) = (node.image.name.clone(), disks.first().context("no disk was chosen")?.clone());
    let enter = move || boot_next_from(enter_in_firmware(&name, &Vec::from_iter(&disks))?);
    // With no entry, a restart could lead back here for ever.
    task::blocking("making a boot entry", FIRMWARE_LIMIT, enter).await.with_context(|| {
        format!("{} is installed, but must be started by hand: remove the installer and restart", disk.name)
    })?;
    report(node, Stage::Installed, &format!("restarting into {disk}")).await;
    node.shut_down(Power::Reboot);
    Ok(())
}

/// Whether a person agrees to a state volume that is plain or weakly sealed. No one is asked if there is no need.
async fn agrees_to_weak_storage(node: &Node, kit: &Kit<'_>) -> Result<bool> {
    let is_on = node.status.borrow().boot.secure_boot;
    let will_be_on = is_on || (enrol::is_allowed(kit.release.enrolment) && enrol::is_possible().await?);
    let is_decided = node.config.borrow().storage.encryption.is_some();
    let Some(why) = storage::weakness(will_be_on).await.filter(|_| !is_decided) else { return Ok(false) };
    let mut keyboard = Keyboard::open();
    say(why);
    say(&format!(
        "type \"yes\" within {CONSENT_TIME:?} to accept that; otherwise the installed node waits for one of those"
    ));
    Ok(timeout(CONSENT_TIME, keyboard.line()).await.is_ok_and(|line| line.trim().eq_ignore_ascii_case("yes")))
}

fn slot_size(node: &Node) -> u64 {
    ashlar_disk::slot_size(node.image.slot_size, node.args.root.size())
}

/// Decides, or asks, until there is an installation to boot, and gives its disks. The first is to be booted.
async fn act(node: &Arc<Node>, menu: &Menu) -> Result<Vec<DiskInfo>> {
    let config = node.config.borrow().install.clone();
    let requests = Wishes {
        config: &config,
        least_size: ashlar_disk::least_disk_size(slot_size(node)),
        boot_entry: menu.our_esp(),
    };
    let (mut changes, deadline) = (devices::changes(), Instant::now() + PATIENCE);
    loop {
        devices::settled(QUIET, SETTLE_LIMIT).await;
        changes.mark_unchanged();
        let disks = survey::disks(node).await?;
        let verdict = choice::choose(&disks, &requests);
        let is_late = match &verdict {
            // Otherwise a blank data disk could be taken while the system's own is still spinning up.
            Ok(Action::Install(_) | Action::Mirror(_)) => {
                requests.boot_entry.is_some()
                    && !config.disk.is_unique()
                    && disks.iter().all(|d| d.installation().is_none())
            }
            Ok(Action::Boot(_)) => false,
            Err(doubt) => matches!(doubt, Doubt::NoMatch(_) | Doubt::NoSecond(_)),
        };
        if is_late && Instant::now() < deadline {
            tokio::select! { _ = changes.changed() => {}, () = sleep_until(deadline) => {} }
            continue;
        }
        let action = match verdict {
            Ok(action) => action,
            Err(doubt) => {
                let mut keyboard = Keyboard::open();
                ask(node, &disks, &doubt, &requests);
                tokio::select! {
                    action = answer(&mut keyboard, &disks, &requests) => action,
                    () = other_disks(node, &disks) => continue,
                }
            }
        };
        node.recover(PART);
        return match action {
            Action::Install(disk) => install(node, &[disk], config.reinstall.count()).await,
            Action::Mirror(pair) => install(node, &pair, config.reinstall.count()).await,
            Action::Boot(disk) => {
                say(&format!("{} holds an installation, which is kept", disk.info.name));
                if let Some(done) = disk.installation().filter(|_| config.reinstall.count() > 0) {
                    say(&format!(
                        "to reinstall, name it in install.disk and set install.reinstall above {}",
                        done.reinstalls
                    ));
                }
                let others = disks.iter().filter(|other| disk.is_mirrored_on(other));
                Ok([disk].into_iter().chain(others).map(|disk| disk.info.clone()).collect())
            }
        };
    }
}

/// Waits until a disk has come or gone.
async fn other_disks(node: &Arc<Node>, known: &[Disk]) {
    let mut changes = devices::changes();
    while survey::disks(node).await.is_ok_and(|disks| disks == known) {
        let _ = changes.changed().await;
    }
}

fn ask(node: &Node, disks: &[Disk], doubt: &Doubt, requests: &Wishes) {
    say(if disks.is_empty() { "this machine shows no disk" } else { "this machine has these disks:" });
    disks.iter().for_each(|disk| say(&format!("  {}", disk.describe(requests.least_size))));
    // Whoever wrote a rule, or boots from a server, may not be at the console.
    if requests.config.disk.is_empty() && matches!(node.origin, Origin::Medium { .. }) {
        say(&doubt.to_string());
    } else {
        node.fail(PART, &doubt.to_string());
    }
    say(question(requests));
}

fn question(requests: &Wishes) -> &'static str {
    if requests.config.mirror { choice::second::QUESTION } else { choice::QUESTION }
}

async fn answer<'a>(keyboard: &mut Keyboard, disks: &'a [Disk], requests: &Wishes<'_>) -> Action<'a> {
    let interpret = if requests.config.mirror { choice::second::interpret_pair } else { choice::interpret };
    loop {
        match interpret(&keyboard.line().await, disks, requests.least_size) {
            Ok(action) => return action,
            Err(problem) => keyboard.refuse(&format!("{problem}; {}", question(requests))),
        }
    }
}

/// On one disk, or on a mirror of two.
async fn install(node: &Arc<Node>, disks: &[&Disk], reinstall: u32) -> Result<Vec<DiskInfo>> {
    let (name, version) = (&node.image.name, &node.image.version);
    let kit = Kit::open(node).await?;
    let infos: Vec<_> = disks.iter().map(|disk| disk.info.clone()).collect();
    for disk in &infos {
        preflight::check(node, &kit.release, disk).await?;
    }
    if disks.len() > 1 {
        devices::load_module("raid1").await.context("nothing is installed, as the mirror would not start")?;
    }
    storage::MAY_BE_WEAK.set(agrees_to_weak_storage(node, &kit).await?).await?;
    let targets = Vec::from_iter(infos.iter().map(DiskInfo::to_string)).join(" and ");
    report(node, Stage::Installing, &format!("installing {name} {version} on {targets}")).await;
    let mut files = kit.files().await?;
    files.extend(config::envelope().map(|config| (ESP_NODE_CONFIG.into(), config.to_bytes())));
    let counts = disks.iter().filter_map(|disk| disk.installation()).map(|found| found.reinstalls);
    let earlier = counts.filter(|&count| count != u32::MAX).max();
    let record = Record { format: RECORD_FORMAT, reinstall: reinstall.max(earlier.unwrap_or(0)) };
    files.push((ESP_RECORD.into(), serde_json::to_vec(&record)?));
    let job = write::Job { root: node.args.root, slot_size: slot_size(node), epoch: node.image.epoch, files };

    let what =
        format!("installing on {}", Vec::from_iter(infos.iter().map(|it| it.name.as_str())).join(" and "));
    let (node, disks) = (node.clone(), Vec::from_iter(disks.iter().copied().cloned()));
    let write = move || {
        let mut targets = disks.iter().map(|disk| claim(&node, disk)).collect::<Result<Vec<_>>>()?;
        let (source, sector_size) = (File::open(&node.root_device)?, disks[0].info.sector_size);
        match &mut targets[..] {
            [first, second] => job.write_mirror(source, [first, second], sector_size, &say),
            targets => job.write(source, &mut targets[0], sector_size, &say),
        }
    };
    task::blocking(&what, WRITE_LIMIT, write).await.map(|()| infos)
}

/// Opens a chosen disk so that nothing else can use it. Blocks.
fn claim(node: &Node, disk: &Disk) -> Result<File> {
    let exclusive = OFlags::EXCL.bits().cast_signed();
    let target = File::options().read(true).write(true).custom_flags(exclusive).open(disk.info.device())?;
    // A disk that was plugged in meanwhile may have been given the same name.
    let is_same = ashlar_disk::describe(Path::new("/sys"), &disk.info.name).as_ref() == Some(&disk.info)
        && survey::holds(&target, disk.info.sector_size, &node.image)? == disk.holds;
    ensure!(is_same, "the disk has changed since it was chosen");
    Ok(target)
}
