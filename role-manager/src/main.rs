//! The role manager as init starts it; with a subcommand, a cluster's service or a helper. Its stderr is the journal.

use std::io::{self, Write};
use std::net::Ipv6Addr;
use std::{env, fs, process};

use anyhow::{Context, Result, bail};
use ashlar_cluster::agent::control_plane;
use ashlar_cluster::{curator, recovery};
use ashlar_formats::image::{API_PORT, INFO_PATH};
use ashlar_kubernetes::gvisor;
use ashlar_role_manager::RoleManager;
use rustix::mm::{MlockAllFlags, mlockall};
use tokio::signal::unix::{SignalKind, signal};

struct Stderr;

impl log::Log for Stderr {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with("ashlar")
    }

    fn log(&self, record: &log::Record) {
        let level = match record.level() {
            log::Level::Error => "error: ",
            log::Level::Warn => "warning: ",
            _ => "",
        };
        if self.enabled(record.metadata()) {
            // A journal that takes no more is no reason to stop.
            let _ = io::stderr().write_all(format!("{level}{}\n", record.args()).as_bytes());
        }
    }

    fn flush(&self) {}
}

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    if env::args().next().is_some_and(|program| program.ends_with(gvisor::NAME)) {
        process::exit(gvisor::run(&arguments)?);
    }
    run(&arguments)
}

#[tokio::main(flavor = "current_thread")]
async fn run(arguments: &[String]) -> Result<()> {
    log::set_logger(&Stderr)?;
    log::set_max_level(log::LevelFilter::Info);
    match arguments.split_first() {
        None => manage_roles().await,
        Some((subcommand, [])) if subcommand == "curator" => {
            ashlar_kubernetes::controllers::start(curator::start()?);
            std::future::pending().await
        }
        Some((subcommand, rest)) if subcommand == "etcd" => match control_plane::launch_etcd(rest)? {},
        Some((subcommand, [service])) if subcommand == "kubernetes" && service == "shutdown" => {
            ashlar_role_manager::pass_shutdown_to_kubelet().await
        }
        Some((subcommand, rest)) if subcommand == "kubernetes" => ashlar_kubernetes::run(rest).await,
        Some((subcommand, [recipient])) if subcommand == "encrypt" => recovery::encrypt(recipient),
        Some(_) => bail!("only init starts this program"),
    }
}

async fn manage_roles() -> Result<()> {
    let image = fs::read(INFO_PATH).with_context(|| format!("cannot read {INFO_PATH}"))?;
    let image = serde_json::from_slice(&image).with_context(|| format!("{INFO_PATH} is damaged"))?;
    // Or a service that uses up the memory would push this program out of it, and the API would stall.
    if let Err(error) = mlockall(MlockAllFlags::CURRENT | MlockAllFlags::ONFAULT) {
        log::warn!("cannot stay in memory: {error}");
    }
    let mut told_to_stop = signal(SignalKind::terminate())?;
    let manager = RoleManager::start(image, "/".into(), (Ipv6Addr::UNSPECIFIED, API_PORT).into());
    told_to_stop.recv().await;
    manager.finish().await;
    // Returning would wait for threads that a stalled disk or screen may hold.
    process::exit(0)
}
