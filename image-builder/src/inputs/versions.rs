//! The versions of Kubernetes, etcd and containerd in an image, which decide what it can be updated from.

use anyhow::{Result, bail};
use ashlar_formats::update::version_numbers;

use super::Lock;
use crate::manifest::Plan;

/// The last Kubernetes whose kubelet works with containerd 1.
const LAST_WITH_CONTAINERD_1: [u32; 2] = [1, 35];

/// The last thing in `url` that looks like a version, since a host's address may come before it.
fn in_url(url: &str) -> Option<String> {
    let runs = url.split(|c: char| !c.is_ascii_digit() && c != '.').map(|run| run.trim_matches('.'));
    runs.rev().find(|run| run.split('.').count() == 3).map(Into::into)
}

/// That of the package that `program` comes from: one of the manifest's, or else the layer's `stock`.
fn of(plan: &Plan, lock: &Lock, program: &str, stock: &[&str]) -> Option<String> {
    let locked = |name: &str| {
        let conda = lock.conda.get(name).map(|package| &package.version);
        conda.or(lock.deb.get(name).map(|package| &package.version)).cloned()
    };
    let downloaded = plan.packages().find_map(|(package, _)| {
        package.take.iter().chain(&package.to).find(|path| path.rsplit('/').next() == Some(program))?;
        in_url(package.url.as_ref()?)
    });
    stock.iter().find_map(|name| locked(name)).or(downloaded)
}

pub fn kubernetes(plan: &Plan, lock: &Lock) -> Option<String> {
    of(plan, lock, "kubelet", &["kubernetes-server", "kubernetes-node"])
        .filter(|_| plan.manifest.includes(ashlar_formats::kubernetes::LAYER))
}

pub fn etcd(plan: &Plan, lock: &Lock) -> Option<String> {
    of(plan, lock, "etcd", &["etcd-server", "etcd"])
        .filter(|_| plan.manifest.includes(ashlar_formats::cluster::LAYER))
}

fn check_runtime(kubernetes: &str, containerd: &str) -> Result<()> {
    if let (Some([major, minor, _]), Some([1, ..])) =
        (version_numbers(kubernetes), version_numbers(containerd))
        && [major, minor] > LAST_WITH_CONTAINERD_1
    {
        bail!(
            "the kubelet of Kubernetes {kubernetes} does not start with containerd {containerd}; add containerd 2 \
             by url, or stay at Kubernetes 1.35"
        );
    }
    Ok(())
}

/// Refuses an image whose workers could not start.
pub fn check(plan: &Plan, lock: &Lock) -> Result<()> {
    match (kubernetes(plan, lock), of(plan, lock, "containerd", &["containerd"])) {
        (Some(kubernetes), Some(containerd)) => check_runtime(&kubernetes, &containerd),
        _ => Ok(()),
    }
}

#[test]
fn a_kubelet_that_needs_containerd_2_is_refused_without_it() {
    let version = in_url("http://127.0.0.1:80/release/v1.36.0/server-linux-amd64.tar.gz").unwrap();
    assert!(check_runtime(&version, "1.7.24~ds1-6").unwrap_err().to_string().contains("Kubernetes 1.36.0"));
    assert!(check_runtime(&version, "2.1.4").is_ok() && check_runtime("1.35.2", "1.7.24~ds1-6").is_ok());
}
