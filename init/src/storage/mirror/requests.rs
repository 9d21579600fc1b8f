//! What an operator asks of a mirror: to add a disk, to keep one of two that differ, or to scrub.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ashlar_disk::Table;
use ashlar_formats::control::Power;
use ashlar_formats::disk::{DiskInfo, Selector};
use ashlar_formats::storage::{Added, HalfState, MirrorDisk, MirrorRequest, MirrorState, MirrorStatus};
use ashlar_formats::text::printable;
use ashlar_formats::units::ByteSize;
use serde_json::{Value, to_value};
use tokio::time::{sleep, timeout};

use super::half::{self, Half, Obstacle};
use super::{COPY_LIMIT, Mirror, SYSTEM, SYSTEM_ID, last_run, report};
use crate::node::Node;
use crate::storage::data::DataDisks;
use crate::storage::ext4::Check;
use crate::storage::secret::VolumeKey;
use crate::storage::state::State;
use crate::storage::volume::Volume;
use crate::storage::{DISK_LIMIT, RESET_PAUSE};
use crate::{devices, task};

/// For the status to show what has just been done.
const REPORT_TIME: Duration = Duration::from_secs(10);

struct Named {
    disk: DiskInfo,
    /// By its serial number or WWN, and not by a name that may be another disk's after the next boot.
    is_exact: bool,
}

pub async fn handle(
    node: &Arc<Node>,
    state: &mut State,
    data: &mut DataDisks,
    request: MirrorRequest,
) -> Result<Value> {
    match request {
        MirrorRequest::Add { volume: name, disk, wipe } => {
            let (volume, key) = match &name {
                Some(name) => data.volume_and_key(name)?,
                None => state.volume_and_key()?,
            };
            Ok(to_value(add(node, (name.as_deref(), volume, key), find(&disk).await?, wipe).await?)?)
        }
        MirrorRequest::Keep { disk } => keep(node, data, find(&disk).await?.disk).await.map(Value::from),
        MirrorRequest::Scrub { volume: name } => {
            let (volume, _) = match &name {
                Some(name) => data.volume_and_key(name)?,
                None => state.volume_and_key()?,
            };
            let mirror = volume.mirror.as_ref().context("it is not mirrored")?;
            let status = node.status.borrow().storage.mirror_of(name.as_deref()).cloned().unwrap_or_default();
            ensure!(
                status.state == MirrorState::Synced,
                "the mirror is {}, so it cannot be scrubbed",
                status.state
            );
            ensure!(volume.is_mounted(), "the volume is not open; `ashlar node status` says why");
            ensure!(status.scrub_percent.is_none(), "a scrub is running already");
            mirror.is_scrub_wanted.store(true, Ordering::Relaxed);
            Ok("A scrub has begun. `ashlar node status` shows its progress and its result.".into())
        }
    }
}

async fn find(name: &str) -> Result<Named> {
    let disks =
        task::blocking("listing the disks", DISK_LIMIT, || Ok(ashlar_disk::list(Path::new("/sys")))).await?;
    pick(disks, name)
}

fn pick(disks: Vec<DiskInfo>, name: &str) -> Result<Named> {
    let text = Some(name.to_owned());
    let rules = [
        Selector { serial: text.clone(), ..Selector::default() },
        Selector { wwn: text, ..Selector::default() },
    ];
    let mut named = disks.into_iter().filter_map(|disk| {
        let is_exact = rules.iter().any(|rule| rule.matches(&disk));
        (is_exact || disk.has_path(name.strip_prefix("/dev/").unwrap_or(name)))
            .then_some(Named { disk, is_exact })
    });
    match (named.next(), named.next()) {
        (Some(only), None) => Ok(only),
        (Some(one), Some(other)) => {
            bail!("that could mean {} or {}; name the disk another way", one.disk, other.disk)
        }
        _ => bail!("the node has no disk \"{:.80}\"; `ashlar node disks` lists them", printable(name)),
    }
}

/// Whether `disk` can be the other half beside one with this table.
fn check_fits(Named { disk, is_exact }: &Named, table: &Table) -> Result<()> {
    ensure!(!disk.read_only && !disk.optical, "{disk} is read-only");
    ensure!(*is_exact || !disk.removable, "{disk} is removable; if it is meant, name it by its serial");
    ensure!(
        disk.sector_size == table.sector_size,
        "{disk} has sectors of {} bytes, and the other disk of {}; both must be alike",
        disk.sector_size,
        table.sector_size
    );
    let needed = table.half().map_or(0, |half| half.end() + ashlar_disk::md::RESERVE);
    ensure!(
        disk.size >= needed,
        "{disk} is too small: the mirror needs {} ({needed} bytes)",
        ByteSize(needed)
    );
    Ok(())
}

/// All that can be known before a volume becomes a mirror.
async fn plan_conversion(node: &Node, volume: &Volume) -> Result<Table> {
    ensure!(!volume.becomes_mirror, "it becomes a mirror at the next boot; reboot first");
    ensure!(volume.is_mounted(), "the volume is not open; `ashlar node status` says why");
    let update = node.status.borrow().update.clone();
    ensure!(
        update.on_trial.is_none() && update.staged.is_none(),
        "an update is staged or on trial, and the other version may know no mirrors; finish it, or roll it back"
    );
    devices::load_module("raid1").await?;
    let (disk, partition) = (volume.disk.clone(), volume.partition.clone());
    task::blocking("reading a partition table", DISK_LIMIT, move || Half::plan(&disk, &partition)).await
}

/// Moves an encrypted volume onto its new array while it is in use.
async fn switch_over(
    node: &Arc<Node>,
    volume: &mut Volume,
    key: &VolumeKey,
    half: Half,
) -> Result<Arc<Mirror>> {
    let mirror = super::assemble(node, vec![half], true).await?;
    if let Err(error) = volume.move_onto(mirror.clone(), key).await {
        let _ = task::blocking("stopping a mirror", DISK_LIMIT, move || mirror.close()).await;
        return Err(error);
    }
    if mirror.volume.is_none() {
        let _ = (SYSTEM_ID.set(mirror.id), SYSTEM.set(Ok(mirror.clone())));
    }
    Ok(super::keep(mirror))
}

async fn add(
    node: &Arc<Node>,
    (name, volume, key): (Option<&str>, &mut Volume, Option<&VolumeKey>),
    named: Named,
    wipe: bool,
) -> Result<Added> {
    let disk = named.disk.clone();
    let table = match volume.mirror.as_ref().map(|mirror| mirror.halves()).as_deref() {
        Some([leader]) => leader.table.clone(),
        Some(_) => bail!("the mirror has two disks; to replace one, pull it first"),
        None => plan_conversion(node, volume).await.context("nothing was changed")?,
    };
    check_fits(&named, &table)?;
    ensure!(!wipe || named.is_exact, "--wipe destroys data, so name the disk by its serial or WWN");
    let config = node.config.borrow().clone();
    let mut others = config.disks.iter().filter(|other| Some(other.name.as_str()) != name);
    if let Some(other) = others.find(|other| other.selector.is_unique() && other.selector.matches(&disk)) {
        bail!("the node config gives {disk} to the data disk {}", other.name);
    }

    let (chosen, id) = (disk.clone(), table.half().and_then(|half| half.mirror()));
    let claim =
        move || Ok((Half::claim(&chosen)?, Half::read(&chosen)?.filter(|half| Some(half.id()) == id)));
    let ((device, contents), returning) = task::blocking("reading the disk", DISK_LIMIT, claim).await?;
    let returning = returning.filter(|_| !wipe && volume.mirror.is_some());
    ensure!(
        wipe || contents.is_blank() || returning.is_some(),
        "{disk} holds {contents}, and is left as it is; to erase it, name it by its serial and give --wipe"
    );

    if volume.mirror.is_none() {
        let first = volume.disk.clone();
        let half =
            task::blocking("making a mirror", DISK_LIMIT, move || Half::convert(&first, &table)).await?;
        volume.becomes_mirror = true;
        let (first, cause) =
            (half.clone(), "the second disk is filled from the next boot on; reboot the node");
        let disks = vec![MirrorDisk::new(&half.disk, HalfState::InSync)];
        let waiting = MirrorStatus { disks, cause: Some(cause.into()), ..MirrorStatus::default() };
        let obstacle = match key {
            Some(key) => switch_over(node, volume, key, half).await.err().map(|error| format!("{error:#}")),
            None => Some("it is not encrypted".into()),
        };
        if let Some(obstacle) = obstacle {
            report::show(node, name, Some(waiting));
            let second = disk.clone();
            task::blocking("laying out the disk", DISK_LIMIT, move || first.lay_out_spare(&second, device))
                .await?;
            let message = format!(
                "{disk} is taken. The volume cannot move onto the mirror while it is in use ({obstacle}), so the \
                 copy begins when you reboot the node."
            );
            return Ok(Added { message, needs_reboot: true });
        }
    }

    let (mirror, second) = (volume.mirror.clone().context("it is not mirrored")?, disk.clone());
    let join = move || match returning {
        Some(half) => {
            drop(device);
            mirror
                .join(&half)
                .context("it is a half of this mirror, and was not taken back; --wipe erases it")
        }
        None => mirror.join(&mirror.leader().again()?.lay_out_spare(&second, device)?),
    };
    task::blocking("adding the disk", COPY_LIMIT, join).await?;
    let is_shown = node.until(|status| status.storage.mirror_of(name).is_some_and(|it| it.cause.is_none()));
    let _ = timeout(REPORT_TIME, is_shown).await;
    Ok(Added { message: format!("{disk} has joined the mirror, and is being filled."), needs_reboot: false })
}

async fn keep(node: &Arc<Node>, data: &mut DataDisks, disk: DiskInfo) -> Result<String> {
    let chosen = disk.clone();
    let kept = task::blocking("reading the disk", DISK_LIMIT, move || Half::read(&chosen)).await?;
    let kept =
        kept.filter(Half::is_complete).with_context(|| format!("{disk} is no whole half of a mirror"))?;
    let name = kept.table.data_volume().map(|volume| volume.name.clone());
    let running = match &name {
        Some(name) => data.mirror(name)?,
        None if SYSTEM_ID.get() == Some(&kept.id()) => super::system().ok().flatten(),
        None => bail!("{disk} is a half of another node's mirror"),
    };
    let halves = half::of_mirror(kept.id()).await;
    let mut losers = match (&running, half::current(&halves).await) {
        (Some(mirror), _) => {
            let leader = mirror.leader();
            ensure!(
                leader.is(&kept),
                "the node runs from {}; reboot it with both disks, and then choose",
                leader.disk
            );
            let has_diverged =
                |half: &Half| mirror.outsider(half).is_some_and(|it| it.state == HalfState::Diverged);
            let losers: Vec<_> = halves.into_iter().filter(has_diverged).collect();
            ensure!(!losers.is_empty(), "no disk differs from it, so there is nothing to choose");
            losers
        }
        (None, Err(Obstacle::Diverged(halves))) => halves,
        (None, Err(Obstacle::Outdated(half))) if half.is(&kept) => Vec::new(),
        _ => bail!("the mirror's disks are not in conflict now; reboot the node"),
    };
    let superblock = kept.sound_superblock()?.clone();
    losers.retain(|half| {
        !half.is(&kept) && !half.superblock.as_ref().is_some_and(|it| it.is_level_with(&superblock))
    });
    let mut done = format!("{disk} is kept.");
    done.extend(losers.iter().map(|half| format!(" {} is overwritten from it.", half.disk)));

    let mirror = running.clone();
    let settle = move || {
        last_run::set(&kept, true)?;
        losers.iter().try_for_each(|half| half.give_up(&superblock))?;
        mirror.zip(losers.first()).map_or(Ok(()), |(mirror, half)| mirror.join(half))
    };
    task::blocking("giving up the other half", COPY_LIMIT, settle).await?;
    log::warn!("{done}");
    match (running, name) {
        (Some(_), _) => {}
        (None, Some(name)) => data.open(&name, Check::IfUnclean).await?,
        (None, None) => {
            // This boot has had its chance to unseal, and may be of the other disk's version.
            let node = node.clone();
            tokio::spawn(async move {
                sleep(RESET_PAUSE).await;
                node.shut_down(Power::Reboot);
            });
            done += " The node is rebooting.";
        }
    }
    Ok(done)
}

#[test]
fn a_disk_is_taken_only_if_it_is_named_clearly_and_fits() {
    use ashlar_formats::units::{GIB, MIB};
    let disk = |name: &str, serial: &str, size, sector_size, removable| DiskInfo {
        name: name.into(),
        serial: Some(serial.into()),
        size,
        sector_size,
        removable,
        ..DiskInfo::default()
    };
    let disks = vec![
        disk("sda", "S1", GIB, 512, false),
        disk("sdb", "twin", GIB - MIB, 512, false),
        disk("sdc", "twin", GIB, 4096, false),
        disk("sdd", "stick", GIB, 512, true),
    ];
    let mut table = Table::data(512, GIB, "db", [1, 2].map(uuid::Uuid::from_u128));
    table.make_half(1);
    for (name, expected) in [
        ("s1", "Ok(true)"),
        ("/dev/sda", "Ok(false)"),
        ("twin", "could mean sdb"),
        ("sdb", "too small"),
        ("sdc", "sectors of 4096"),
        ("sdd", "is removable"),
        ("stick", "Ok(true)"),
        ("sda1", "no disk"),
    ] {
        let outcome =
            pick(disks.clone(), name).and_then(|named| check_fits(&named, &table).map(|()| named.is_exact));
        assert!(format!("{outcome:?}").contains(expected), "{name}: {outcome:?}");
    }
}
