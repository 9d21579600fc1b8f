//! From the kernel's hand-over to a running node: mounts the root, then starts every task.

mod copied_iso;
mod entropy;
pub mod mounts;
mod root;
mod root_choice;

use std::future::Future;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use ashlar_formats::cmdline::{BootArgs, BootMode};
use ashlar_formats::control::Power;
use ashlar_formats::image::{INFO_PATH, ImageInfo};
use ashlar_formats::status::{BootStatus, Phase, Status};
use tokio::sync::watch;

pub use self::root::move_root;
use crate::efi::SecureBoot;
use crate::node::{Node, Origin};
use crate::supervisor::Supervisor;
use crate::{
    clock, config, control, devices, firewall, heap, install, logging, netboot, network, power, process,
    pstore, readiness, shutdown, storage, task, update, uptime, watchdog,
};

/// Runs the node until it is to be switched off. An error means that there is no root to run it from.
pub async fn run() -> Result<Power> {
    let feeding = watch::Sender::new(None);
    let mut fed = feeding.subscribe();
    task::supervise("reaper", process::reap);
    task::supervise("watchdog", move || watchdog::run(feeding.clone()));
    task::supervise("devices", devices::run);
    task::supervise("heap", heap::trim);

    let (_, node) = tokio::join!(biased; entropy::gather(), mount_root());
    let node = match node {
        Err(error) if error.is::<storage::mirror::Restart>() => return Ok(Power::Reboot),
        node => Arc::new(node?),
    };
    log::info!("{} {}, Secure Boot {}", node.image.name, node.image.version, SecureBoot::read());
    devices::use_new_root();
    storage::load_drivers(&node);
    for name in node.image.load_modules.clone() {
        tokio::spawn(async move {
            devices::load_module(&name).await.inspect_err(|error| log::warn!("{error:#}"))
        });
    }
    let watched = node.clone();
    tokio::spawn(async move {
        loop {
            watched.update(|status| status.boot.watchdog = fed.borrow_and_update().clone());
            if fed.changed().await.is_err() {
                break;
            }
        }
    });

    supervise("power", &node, power::run);
    storage::mirror::start(&node).await;
    let loading = node.clone();
    if let Err(error) = task::contained(async move { config::load(&loading).await }).await {
        log::error!("cannot read the node config: {error:#}");
        // The image's own config is then in force, and may have one.
        firewall::enforce(&node, &node.image.node).await;
    }
    let is_installed = matches!(node.origin, Origin::Disk { .. });
    if is_installed {
        install::enrol_first(&node).await;
    }
    supervise("clock", &node, clock::run);
    supervise("storage", &node, storage::run);
    supervise("network", &node, network::run);
    supervise("wireguard", &node, network::wireguard::run);
    supervise("firewall", &node, firewall::run);
    supervise("config", &node, config::run);
    supervise("netboot", &node, netboot::run);
    if !is_installed {
        install::enrol_first(&node).await;
    }
    netboot::release(&node).await;
    supervise("install", &node, install::run);
    let supervisor = Supervisor::new(node.clone());
    if node.is_installing() {
        install::remote::begin(&node)?;
        supervise("installer's status", &node, install::remote::publish);
        supervise("control", &supervisor, control::serve);
        supervise("supervisor", &supervisor, Supervisor::run);
    } else if node.power.borrow().is_none() {
        supervise("secrets", &node, crate::secrets::load);
        supervise("control", &supervisor, control::serve);
        supervise("supervisor", &supervisor, Supervisor::run);
        supervise("readiness", &supervisor, readiness::run);
        supervise("update", &supervisor, update::run);
    }
    supervise("kernel log", &node, logging::follow_kernel);
    supervise("journal", &node, logging::save_journal);
    supervise("pstore", &node, pstore::run);
    task::supervise("disk names", devices::disk_links::run);

    let power = node.power.subscribe().wait_for(Option::is_some).await?.unwrap_or(Power::Reboot);
    shutdown::run(&supervisor, power).await;
    Ok(power)
}

fn supervise<T, F>(name: &'static str, shared: &Arc<T>, work: fn(Arc<T>) -> F)
where
    T: Send + Sync + 'static,
    F: Future<Output = Result<()>> + Send + 'static,
{
    let shared = shared.clone();
    task::supervise(name, move || work(shared.clone()));
}

async fn mount_root() -> Result<Node> {
    let init_started = uptime::ms();
    let args = BootArgs::parse(&String::from_utf8_lossy(&std::fs::read("/proc/cmdline")?))?;
    let search = async {
        if Path::new("/sys/firmware/efi").exists() {
            devices::load_module("efivarfs").await?;
            mounts::firmware_variables()?;
        }
        devices::load_module("dm-verity").await?;
        match args.mode {
            BootMode::Disk | BootMode::Installer => root::find(args).await,
            BootMode::Netboot => {
                netboot::fetch_root(args).await.map(|(device, session)| (Origin::Network(session), device))
            }
        }
    };
    let ((origin, root_device), ()) = tokio::try_join!(search, devices::load_module("erofs"))?;

    let device = root_device.clone();
    let open = move || {
        mounts::switch_root(&root::verified(&device, args.root)?)?;
        Ok(serde_json::from_slice::<ImageInfo>(&std::fs::read(INFO_PATH)?)?)
    };
    let image =
        task::blocking("opening the root", Duration::from_secs(120), open).await.with_context(|| {
            format!("the root on {} cannot be read, or does not match its signed hash", root_device.display())
        })?;

    let phase = |name: &str, start_ms, end_ms| Phase { name: name.into(), start_ms, end_ms };
    let boot = BootStatus {
        mode: args.mode,
        slot: if let Origin::Disk { slot, .. } = origin { Some(slot) } else { None },
        secure_boot: SecureBoot::read() == SecureBoot::On,
        root_hash: args.root.hash.to_string(),
        kernel: rustix::system::uname().release().to_string_lossy().into(),
        watchdog: None,
        phases: vec![phase("kernel", 0, init_started), phase("root", init_started, uptime::ms())],
    };
    let status =
        Status { image: image.name.clone(), version: image.version.clone(), boot, ..Status::default() };
    Ok(Node {
        config: watch::Sender::new(Arc::new(image.node.clone())),
        status: watch::Sender::new(status),
        hosts: watch::Sender::default(),
        power: watch::Sender::new(None),
        image,
        args,
        origin,
        root_device,
    })
}
