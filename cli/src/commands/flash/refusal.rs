//! Decides whether a device may be written to. Only being fixed can be overruled.

use std::fmt;

use ashlar_formats::units::ByteSize;

use super::host::Disk;

/// A disk with one of these on it runs the host.
const SYSTEM_MOUNTS: [&str; 9] =
    ["/", "/boot", "/boot/efi", "/efi", "/usr", "/var", "/home", "/nix", "/sysroot"];

#[derive(Debug, PartialEq, Eq)]
pub enum Refusal {
    Partition { of: String },
    HostsOwn { holds: String },
    Mounted { at: String },
    Held { by: String },
    NoMedium,
    ReadOnly,
    Fixed,
    SectorSize { has: u32, needs: u32 },
    TooSmall { has: u64, needs: u64 },
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Partition { of } => write!(f, "it is a partition; name the whole disk, /dev/{of}"),
            Self::HostsOwn { holds } => write!(f, "it is this machine's own disk, and holds {holds}"),
            Self::Mounted { at } => write!(f, "it is mounted at {at}; unmount it first"),
            Self::Held { by } => {
                write!(f, "it is part of {by} (RAID, LVM or an open encrypted volume); close that first")
            }
            Self::NoMedium => write!(f, "it has no medium, or has been ejected; plug it in again"),
            Self::ReadOnly => write!(f, "it is read-only, or a CD drive; for a CD, build with --format iso"),
            Self::Fixed => write!(f, "it is not a removable disk; if you are sure, add --force"),
            Self::SectorSize { has, needs } => {
                write!(
                    f,
                    "its sector size is {has} bytes, and the installer boots only from {needs}; use another stick"
                )
            }
            Self::TooSmall { has, needs } => {
                write!(
                    f,
                    "it is too small: it has {}, and the installer needs {}",
                    ByteSize(*has),
                    ByteSize(*needs)
                )
            }
        }
    }
}

impl std::error::Error for Refusal {}

/// What is wrong with a disk, whatever the image.
pub fn of_disk(disk: &Disk, force: bool) -> Option<Refusal> {
    let system = disk.mounts.iter().find(|mount| SYSTEM_MOUNTS.contains(&mount.as_str()));
    let refusals = [
        system.cloned().or(disk.has_swap.then(|| "its swap".into())).map(|holds| Refusal::HostsOwn { holds }),
        disk.part_of.clone().map(|of| Refusal::Partition { of }),
        disk.mounts.first().cloned().map(|at| Refusal::Mounted { at }),
        disk.holders.first().cloned().map(|by| Refusal::Held { by }),
        (disk.info.read_only || disk.info.optical).then_some(Refusal::ReadOnly),
        (disk.info.size == 0).then_some(Refusal::NoMedium),
        (!disk.info.removable && !force).then_some(Refusal::Fixed),
    ];
    refusals.into_iter().flatten().next()
}

#[derive(Clone, Copy)]
pub struct Shape {
    pub size: u64,
    pub sector_size: u32,
}

pub fn of_shape(device: Shape, image: Shape) -> Option<Refusal> {
    if device.sector_size != image.sector_size {
        return Some(Refusal::SectorSize { has: device.sector_size, needs: image.sector_size });
    }
    (device.size < image.size).then_some(Refusal::TooSmall { has: device.size, needs: image.size })
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::super::host::Host;
    use super::*;

    /// A made-up machine: sda is a fixed disk and sdb a stick. Each has a partition, and dm-0 is not yet on any.
    struct Machine(tempfile::TempDir);

    const SDA: &str = "sys/devices/pci0/ata1/block/sda";
    const SDB: &str = "sys/devices/pci0/usb1/block/sdb";
    const DM: &str = "sys/devices/virtual/block/dm-0";

    impl Machine {
        fn new() -> Self {
            let machine = Self(tempfile::tempdir().unwrap());
            for (folder, name, minor) in [(SDA, "sda", 0), (SDB, "sdb", 16)] {
                let files =
                    [("size", "2097152"), ("queue/logical_block_size", "512"), ("device/model", "Disk")];
                files.iter().for_each(|(file, text)| machine.write(&format!("{folder}/{file}"), text));
                machine.write(&format!("{folder}/{name}1/partition"), "1");
                machine.link(&format!("sys/block/{name}"), folder);
                for (folder, minor) in [(folder.into(), minor), (format!("{folder}/{name}1"), minor + 1)] {
                    machine.write(&format!("{folder}/dev"), &format!("8:{minor}\n"));
                    machine.link(&format!("sys/dev/block/8:{minor}"), &folder);
                }
            }
            machine.write(&format!("{DM}/dev"), "254:0\n");
            machine.write(&format!("{DM}/dm/name"), "vault\n");
            machine.mount("0:20", "/proc", "proc");
            machine
        }

        fn write(&self, path: &str, text: &str) {
            let path = self.0.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }

        fn link(&self, path: &str, to: &str) {
            let path = self.0.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            symlink(self.0.path().join(to), path).unwrap();
        }

        fn mount(&self, number: &str, at: &str, source: &str) {
            self.write(
                "proc/self/mountinfo",
                &format!("30 1 {number} / {at} rw shared:1 - any {source} rw\n"),
            );
        }

        fn refusal(&self, minor: u32, force: bool) -> Option<Refusal> {
            of_disk(&Host::at(self.0.path()).disk(8, minor).unwrap(), force)
        }
    }

    #[test]
    fn only_an_idle_stick_is_taken_unless_forced() {
        let machine = Machine::new();
        assert_eq!(machine.refusal(16, false), None);
        assert_eq!(machine.refusal(0, false), Some(Refusal::Fixed));
        assert_eq!(machine.refusal(0, true), None);
        assert_eq!(machine.refusal(17, true), Some(Refusal::Partition { of: "sdb".into() }));
        let sticks = Host::at(machine.0.path()).sticks().unwrap();
        assert_eq!(sticks.iter().map(|stick| &stick.info.name).collect::<Vec<_>>(), ["sdb"]);

        machine.write(&format!("{SDB}/size"), "0");
        assert_eq!(machine.refusal(16, true), Some(Refusal::NoMedium));
        machine.write(&format!("{SDB}/ro"), "1");
        assert_eq!(machine.refusal(16, true), Some(Refusal::ReadOnly));
    }

    #[test]
    fn force_never_takes_a_disk_that_is_in_use() {
        let machine = Machine::new();
        let own = |holds: &str| Some(Refusal::HostsOwn { holds: holds.into() });
        machine.mount("8:17", "/media/my\\040stick", "/dev/sdb1");
        assert_eq!(machine.refusal(16, true), Some(Refusal::Mounted { at: "/media/my stick".into() }));
        assert_eq!(machine.refusal(0, true), None);
        machine.mount("8:17", "/", "/dev/root");
        assert_eq!(machine.refusal(16, true), own("/"));
        machine.mount("0:33", "/home", "/dev/sda1");
        assert_eq!(machine.refusal(0, true), own("/home"));

        machine.link(&format!("{SDB}/sdb1/holders/dm-0"), DM);
        assert_eq!(machine.refusal(16, true), Some(Refusal::Held { by: "dm-0".into() }));
        machine.mount("0:33", "/", "/dev/mapper/vault");
        assert_eq!(machine.refusal(16, true), own("/"));
        machine.write("proc/swaps", "Filename Type Size Used Priority\n/dev/sda1\tpartition\t1 0 -2\n");
        assert_eq!(machine.refusal(0, true), own("its swap"));
    }

    #[test]
    fn a_disk_whose_use_cannot_be_learnt_is_an_error() {
        let machine = Machine::new();
        assert!(Host::at(machine.0.path()).disk(8, 99).is_err());
        fs::remove_file(machine.0.path().join("proc/self/mountinfo")).unwrap();
        assert!(Host::at(machine.0.path()).disk(8, 16).is_err());
    }

    #[test]
    fn the_image_must_fit_and_have_the_same_sectors() {
        let refusal =
            |size, sector_size| of_shape(Shape { size, sector_size }, Shape { size: 4096, sector_size: 512 });
        assert_eq!(refusal(4096, 512), None);
        assert_eq!(refusal(3584, 512), Some(Refusal::TooSmall { has: 3584, needs: 4096 }));
        assert_eq!(refusal(8192, 4096), Some(Refusal::SectorSize { has: 4096, needs: 512 }));
    }
}
