//! A network for several VMs, without root: one more QEMU, which has no machine and only passes frames on.
//!
//! It has a Unix socket for each VM, and QEMU's user-mode network as router, DHCP server and way in.

use std::fs::{self, DirBuilder};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use ashlar_formats::text::{NAME_RULE, is_name};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use super::{Instance, host};

/// The DHCP server has this many addresses.
pub const PORTS: u8 = 16;

/// A VM's place on a switch.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plug {
    pub switch: String,
    pub port: u8,
}

impl Plug {
    /// From a named VM's folder. A socket's path must be short.
    pub(super) fn socket(&self) -> String {
        format!("../../switches/{}/{}.sock", self.switch, self.port)
    }

    pub(super) fn mac(&self) -> String {
        format!("52:54:00:a5:00:{:02x}", self.port)
    }
}

pub struct Switch {
    pub name: String,
    folder: PathBuf,
}

impl Switch {
    pub fn named(name: &str) -> Result<Self> {
        ensure!(is_name(name), "{name:?} cannot name a switch; {NAME_RULE}");
        Ok(Self {
            name: name.into(),
            folder: host::xdg_folder("XDG_STATE_HOME", ".local/state")?.join("switches").join(name),
        })
    }

    pub fn is_running(&self) -> bool {
        Instance::at(&self.folder).is_running()
    }

    /// One that is running is left as it is.
    pub fn start(&self, subnet: Ipv4Net, offline: bool) -> Result<()> {
        ensure!((8..=26).contains(&subnet.prefix_len()), "give a subnet from /8 to /26");
        if self.is_running() {
            return Ok(());
        }
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let restrict = if offline { "on" } else { "off" };
        let ends = (1..=PORTS).map(|port| {
            (format!("port{port}"), format!("stream,server=on,addr.type=unix,addr.path={port}.sock"))
        });
        let ends =
            ends.chain([("net".into(), format!("user,ipv6=off,restrict={restrict},net={}", subnet.trunc()))]);
        let devices = ends.flat_map(|(id, end)| {
            [format!("{end},id={id}"), format!("hubport,id=hub-{id},hubid=0,netdev={id}")]
        });
        let arguments = ["-machine".into(), "none".into()]
            .into_iter()
            .chain(devices.flat_map(|device| ["-netdev".into(), device]));
        Instance::start_bare(arguments.collect(), &self.folder)
            .map(drop)
            .context("cannot start the switch, which needs QEMU 7.2 or later")
    }

    pub fn remove(&self) -> Result<()> {
        Instance::at(&self.folder).kill()?;
        if self.folder.exists() { Ok(fs::remove_dir_all(&self.folder)?) } else { Ok(()) }
    }

    /// Where a port of a VM on this switch is, on the host's loopback address.
    pub fn reach(&self, guest: Ipv4Addr, port: u16) -> Result<SocketAddr> {
        let switch = Instance::at(&self.folder);
        let find = || anyhow::Ok(switch.all_forwards()?.remove(&(guest, port).into()));
        if let Some(found) = find()? {
            return Ok(found);
        }
        switch.monitor_line(&format!("hostfwd_add net tcp:127.0.0.1:0-{guest}:{port}"))?;
        find()?.context("the switch cannot forward a port")
    }
}
