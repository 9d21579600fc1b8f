//! Kubernetes on a node: the services of its two roles, and those of them that are this program.
//!
//! ```text
//! membership ─ programs (pure) ─→ files in each service's folder, and services for init
//!
//! controller   kube-apiserver → kube-controller-manager, kube-scheduler, kube-api-address
//! worker       kube-dns-address → kube-dns → kube-pods → containerd → kube-images → kubelet → kube-shutdown
//!              kube-volumes, kube-addresses
//! either       kube-balancer, kube-network, kube-proxy
//! ```
//!
//! It may use `ashlar-cluster`, and what that uses.

mod addresses;
mod balancer;
mod client;
pub mod controllers;
mod dns;
mod election;
mod installed;
mod network;
mod pods;
mod programs;
mod ready;
mod volumes;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

pub use self::installed::Installed;
pub use self::network::tunnel_key;
pub use self::pods::gvisor;
pub use self::pods::shutdown::announce as announce_shutdown;

const COMMAND_LIMIT: Duration = Duration::from_secs(60);

/// Runs the service that [`programs`] starts with these words.
pub async fn run(arguments: &[String]) -> Result<()> {
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["balancer"] => balancer::run().await,
        ["dns", domain, pod_range] => dns::run(domain.into(), pod_range.parse()?).await,
        ["network"] => network::run().await,
        ["pods"] => pods::hold().await,
        ["images"] => pods::images::import().await,
        ["containerd"] => match pods::containerd::launch()? {},
        ["volumes", node] => volumes::run(node).await,
        ["addresses", node] => addresses::for_services(node).await,
        ["api-address", node, address] => addresses::for_api(node, address.parse()?).await,
        ["ready"] => ready::check().await,
        // The first process of every pod. Where a pod shares its processes, it inherits their orphans.
        ["sandbox"] => {
            let (mut stop, mut ended) = (signal(SignalKind::terminate())?, signal(SignalKind::child())?);
            loop {
                tokio::select! {
                    _ = stop.recv() => return Ok(()),
                    _ = ended.recv() => while let Ok(Some(_)) = rustix::process::wait(rustix::process::WaitOptions::NOHANG) {},
                }
            }
        }
        _ => bail!("only init starts this program"),
    }
}

/// Runs a program to its end with `input`, and gives its output.
async fn command(arguments: &[&str], input: &str, limit: Duration) -> Result<String> {
    let run = async {
        let mut command = Command::new(arguments[0]);
        command.args(&arguments[1..]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.kill_on_drop(true).spawn()?;
        let mut stdin = child.stdin.take().context("it has no input")?;
        // If it ends without reading, its own words say why.
        let (_, output) =
            tokio::join!(async move { stdin.write_all(input.as_bytes()).await }, child.wait_with_output());
        let output = output?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    };
    timeout(limit, run)
        .await
        .unwrap_or_else(|late| Err(late.into()))
        .with_context(|| format!("{} failed", arguments[0]))
}

/// The folder is a service's own, so nothing in it is followed. No file is synced: all are written anew
/// before any service starts.
fn replace(path: &Path, text: &str) -> io::Result<()> {
    let draft = path.with_added_extension("new");
    let _ = fs::remove_file(&draft);
    File::options().write(true).create_new(true).mode(0o644).open(&draft)?.write_all(text.as_bytes())?;
    fs::rename(draft, path)
}

/// One of the files that the role manager keeps in the service's folder.
fn read_json<T: DeserializeOwned>(name: &str) -> Result<T> {
    Ok(serde_json::from_slice(&fs::read(name).with_context(|| format!("cannot read {name}"))?)?)
}
