//! Keeps /dev/disk/by-id, with the names that udev gives. Other people's software finds its disks there.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use tokio::time::sleep;

use crate::task;

const FOLDER: &str = "/dev/disk/by-id";
/// Where a SATA disk's IDENTIFY data starts in the SCSI page 0x89, and where its serial and model are in that.
const IDENTIFY: usize = 60;
const ATA_SERIAL: std::ops::Range<usize> = IDENTIFY + 20..IDENTIFY + 40;
const ATA_MODEL: std::ops::Range<usize> = IDENTIFY + 54..IDENTIFY + 94;

/// A device's own text, as part of a file's name.
fn plain(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes).replace('\0', " ");
    let words = text.split_whitespace().collect::<Vec<_>>().join("_");
    words.replace(|c: char| !c.is_ascii_alphanumeric() && !"#+-.:=@_".contains(c), "_")
}

/// The names of the disk `name`, whose folder in sysfs is `disk`.
fn ids(disk: &Path, name: &str) -> Vec<String> {
    let text = |file: &str| Some(plain(&fs::read(disk.join(file)).ok()?)).filter(|text| !text.is_empty());
    if name.starts_with("vd") {
        return Vec::from_iter(text("serial").map(|serial| format!("virtio-{serial}")));
    }
    let mut ids = Vec::new();
    if name.starts_with("nvme") {
        ids.extend(text("wwid").map(|id| format!("nvme-{id}")));
        if let (Some(model), Some(serial), Some(number)) =
            (text("device/model"), text("device/serial"), text("nsid"))
        {
            ids.push(format!("nvme-{model}_{serial}_{number}"));
            ids.extend((number == "1").then(|| format!("nvme-{model}_{serial}")));
        }
        return ids;
    }
    let wwid = text("device/wwid").unwrap_or_default();
    if let Some(digits) = wwid.strip_prefix("naa.") {
        ids.extend([format!("wwn-0x{digits}"), format!("scsi-3{digits}")]);
    }
    ids.extend(wwid.strip_prefix("eui.").map(|digits| format!("scsi-2{digits}")));
    let page = fs::read(disk.join("device/vpd_pg89")).unwrap_or_default();
    let swapped =
        |bytes: &[u8]| plain(&Vec::from_iter(bytes.chunks(2).flat_map(|pair| pair.iter().rev().copied())));
    let serial = fs::read(disk.join("device/vpd_pg80")).ok().and_then(|page| Some(plain(page.get(4..)?)));
    if let (Some(model), Some(serial)) = (page.get(ATA_MODEL), page.get(ATA_SERIAL)) {
        ids.push(format!("ata-{}_{}", swapped(model), swapped(serial)));
    } else if let (Some(vendor), Some(model), Some(serial)) =
        (text("device/vendor"), text("device/model"), serial)
    {
        ids.push(format!("scsi-S{vendor}_{model}_{serial}"));
    }
    ids
}

fn entries(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let found = fs::read_dir(folder).into_iter().flatten().flatten();
    found.map(|entry| (entry.file_name().to_string_lossy().into(), entry.path()))
}

/// The kernel's name of each disk and partition, by its link's name.
fn links(block: &Path) -> BTreeMap<String, String> {
    let mut links = BTreeMap::new();
    let disks: BTreeMap<_, _> = entries(block).collect();
    for (name, disk) in
        disks.iter().filter(|(_, disk)| !fs::read(disk.join("hidden")).is_ok_and(|it| it == b"1\n"))
    {
        for id in ids(disk, name) {
            for (part, folder) in entries(disk).filter(|(part, _)| part.starts_with(name)) {
                let number = fs::read_to_string(folder.join("partition")).unwrap_or_default();
                links.entry(format!("{id}-part{}", number.trim())).or_insert(part);
            }
            links.entry(id).or_insert_with(|| name.clone());
        }
    }
    links
}

fn refresh() -> Result<()> {
    let (folder, mut wanted) = (Path::new(FOLDER), links(Path::new("/sys/block")));
    fs::create_dir_all(folder)?;
    for (id, link) in entries(folder) {
        let target = wanted.get(&id).map(|name| Path::new("../..").join(name));
        if target.is_some() && fs::read_link(&link).ok() == target {
            wanted.remove(&id);
        } else {
            fs::remove_file(link)?;
        }
    }
    // A name that is too long for a file is left out.
    wanted.iter().for_each(|(id, name)| drop(symlink(format!("../../{name}"), folder.join(id))));
    Ok(())
}

pub async fn run() -> Result<()> {
    let mut changes = super::DISK_CHANGES.subscribe();
    loop {
        // Disks and their partitions come in bursts.
        sleep(Duration::from_millis(500)).await;
        changes.mark_unchanged();
        task::blocking("naming the disks", Duration::from_secs(300), refresh).await?;
        changes.changed().await?;
    }
}

#[test]
fn disks_have_the_names_that_udev_gives() {
    let block = tempfile::tempdir().unwrap();
    let mut identify = vec![b' '; 572];
    identify[ATA_SERIAL][..4].copy_from_slice(b"1S32");
    identify[ATA_MODEL][..8].copy_from_slice(b"iB giDks");
    for (file, bytes) in [
        ("vda/serial", &b"../os"[..]),
        ("vda/vda2/partition", b"2\n"),
        ("nvme0n1/wwid", b"eui.0025\n"),
        ("nvme0n1/nsid", b"1\n"),
        ("nvme0n1/device/model", b"Fast SSD  \n"),
        ("nvme0n1/device/serial", b" N1\n"),
        ("sda/device/wwid", b"naa.5000c5\n"),
        ("sda/device/vpd_pg89", &identify),
    ] {
        crate::files::replace(&block.path().join(file), bytes, 0o644).unwrap();
    }
    assert_eq!(
        Vec::from_iter(links(block.path()).iter().map(|(id, name)| format!("{id} {name}"))),
        [
            "ata-Big_Disk_S123 sda",
            "nvme-Fast_SSD_N1 nvme0n1",
            "nvme-Fast_SSD_N1_1 nvme0n1",
            "nvme-eui.0025 nvme0n1",
            "scsi-35000c5 sda",
            "virtio-.._os vda",
            "virtio-.._os-part2 vda2",
            "wwn-0x5000c5 sda",
        ]
    );
}
