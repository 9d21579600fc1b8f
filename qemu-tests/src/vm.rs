//! A machine for a test: its disks, firmware variables and TPM, which last from one boot to the next.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use ashlar_formats::image::API_PORT;
use ashlar_formats::units::{ByteSize, GIB, MIB};
use ashlar_vm::{Boot, Forward, Instance, Lifetime, Machine, Network, disk, quoted, variables};
use tempfile::TempDir;

use crate::guest::PROBE_SOCKET;
use crate::{Guest, Image, succeed};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bus {
    Virtio,
    Nvme,
    Ahci,
    /// On virtio-scsi, from which `device_del diskN` pulls it at once.
    Scsi,
    /// A removable stick.
    Usb,
    /// On virtio-scsi.
    Cd,
}

/// A raw file as a disk.
#[derive(Clone)]
pub struct Drive {
    pub path: PathBuf,
    pub bus: Bus,
    pub sector_size: u32,
    pub serial: String,
    /// Firmware tries the lowest first.
    pub boot_order: Option<u32>,
}

impl Drive {
    /// Each has a controller of its own, in the order of the list.
    fn arguments(&self, n: usize) -> Vec<String> {
        let Self { sector_size, serial, .. } = self;
        let access =
            if self.bus == Bus::Cd { "media=cdrom,readonly=on" } else { "cache=unsafe,discard=unmap" };
        let drive = format!("if=none,id=drive{n},format=raw,{access},file={}", quoted(&self.path).unwrap());
        let boot = self.boot_order.map(|order| format!(",bootindex={order}")).unwrap_or_default();
        let disk = format!("id=disk{n},drive=drive{n},serial={serial}{boot}");
        let sectors = format!("logical_block_size={sector_size},physical_block_size={sector_size}");
        let devices = match self.bus {
            Bus::Virtio => vec![format!("virtio-blk-pci,{disk},{sectors}")],
            Bus::Nvme => vec![format!("nvme,{disk},{sectors}")],
            Bus::Ahci => vec![format!("ich9-ahci,id=bus{n}"), format!("ide-hd,bus=bus{n}.0,{disk}")],
            Bus::Usb => {
                vec![format!("qemu-xhci,id=bus{n}"), format!("usb-storage,bus=bus{n}.0,removable=on,{disk}")]
            }
            Bus::Scsi => {
                vec![format!("virtio-scsi-pci,id=bus{n}"), format!("scsi-hd,bus=bus{n}.0,{disk},{sectors}")]
            }
            Bus::Cd => vec![format!("virtio-scsi-pci,id=bus{n}"), format!("scsi-cd,bus=bus{n}.0,{disk}")],
        };
        ["-drive".into(), drive]
            .into_iter()
            .chain(devices.into_iter().flat_map(|device| ["-device".into(), device]))
            .collect()
    }
}

pub struct Vm {
    pub image: Image,
    /// Holds "variables.fd", "tpm/" and the disks.
    pub folder: TempDir,
    pub drives: Vec<Drive>,
    /// Change it freely between boots. For a network of the test's own, use `Network::None` and [`Self::add`].
    pub machine: Machine,
    /// Whether a new TPM has swtpm's four PCR banks, as under `ashlar run`, or only SHA-256. Firmware hashes the UKI
    /// once for each.
    pub all_pcr_banks: bool,
}

impl Vm {
    /// Secure Boot on with the image's keys, a TPM, one CPU, and the image on a virtio disk of 8 GiB.
    pub fn new(image: &Image) -> Self {
        let mut vm = Self::diskless(image);
        vm.add_copy("system", &image.out("test.raw"), 8 * GIB, Bus::Virtio).boot_order = Some(1);
        vm
    }

    pub fn diskless(image: &Image) -> Self {
        let folder = TempDir::with_prefix("ashlar-test-").unwrap();
        variables::create(folder.path(), Some(&image.signature_lists())).unwrap();
        let machine = Machine { memory: ByteSize(512 * MIB), ..Machine::default() };
        Self { image: image.clone(), folder, drives: Vec::new(), machine, all_pcr_banks: false }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Adds a disk of zeroes. `serial` names its file too: `SERIAL.raw`.
    pub fn add_blank(&mut self, serial: &str, size: u64, bus: Bus) -> &mut Drive {
        let path = self.path(&format!("{serial}.raw"));
        File::create(&path).unwrap().set_len(size).unwrap();
        self.drives.push_mut(Drive { path, bus, sector_size: 512, serial: serial.into(), boot_order: None })
    }

    /// Adds a disk that begins as a copy of `from`, and is at least `size` bytes.
    pub fn add_copy(&mut self, serial: &str, from: &Path, size: u64, bus: Bus) -> &mut Drive {
        let drive = self.add_blank(serial, 0, bus);
        disk::copy(from, &drive.path, size).unwrap();
        drive.sector_size = disk::sector_size(from).unwrap_or(512);
        drive
    }

    /// More words for QEMU, which runs in the VM's folder.
    pub fn add(&mut self, arguments: &[&str]) {
        self.machine.extra_arguments.extend(arguments.iter().map(|word| (*word).to_owned()));
    }

    /// Empties the firmware's variables. Secure Boot is then off, until something enrols keys.
    pub fn enter_setup_mode(&self) {
        variables::create(self.folder.path(), None).unwrap();
    }

    /// Boots without firmware or TPM, which takes less than half the time.
    pub fn skip_firmware(&mut self) {
        disk::unpack_uki(&self.image.out("test.efi"), self.folder.path()).unwrap();
        (self.machine.boot, self.machine.tpm) = (Boot::Direct, false);
    }

    /// Signs a node config, and gives it to later boots by fw_cfg.
    pub fn give_config(&mut self, toml: &str) {
        fs::write(self.path("node.toml"), toml).unwrap();
        let signed = ashlar::sign_node_config(&self.image.dir, &self.path("node.toml")).unwrap();
        fs::write(self.machine.node_config.insert(self.folder.path().join("node-config.json")), signed)
            .unwrap();
    }

    /// `ashlar -C` the image's project, remembering what it learns in this VM's folder.
    pub fn ashlar(&self) -> Command {
        self.image.ashlar(self.folder.path())
    }

    /// Powers on. QEMU is in the calling thread's network namespace, and dies with that thread.
    pub fn boot(&self) -> Guest<'_> {
        let tpm = self.path("tpm");
        if self.machine.tpm && !self.all_pcr_banks && !tpm.exists() {
            fs::create_dir(&tpm).unwrap();
            succeed(
                Command::new("swtpm_setup").args(["--tpm2", "--pcr-banks", "sha256", "--tpmstate"]).arg(tpm),
            );
        }
        let mut machine = self.machine.clone();
        let drives = self.drives.iter().enumerate().flat_map(|(n, drive)| drive.arguments(n));
        let chardev = format!("socket,id=probe,path={PROBE_SOCKET},server=on,wait=off");
        let port = "virtserialport,bus=probe-bus.0,chardev=probe,name=probe";
        let probe =
            ["-chardev", &chardev, "-device", "virtio-serial-pci,id=probe-bus,max_ports=2", "-device", port];
        machine.extra_arguments.splice(0..0, drives.chain(probe.map(String::from)));
        let instance = Instance::start(&machine, self.folder.path(), Lifetime::Bound).unwrap();
        if machine.network != Network::None {
            instance.forward(Forward { host: Some(0), guest: API_PORT }).unwrap();
        }
        Guest::new(self, instance)
    }

    pub fn boot_ready(&self) -> Guest<'_> {
        let mut guest = self.boot();
        guest.ready();
        guest
    }
}
