//! A real control plane on this machine, in a network namespace: what needs no pod, with kubectl, helm and CoreDNS.

#[path = "../host_cluster/mod.rs"]
mod host_cluster;

use std::path::Path;
use std::process::Command;
use std::{env, thread};

use host_cluster::Desk;

const INSIDE: &str = "ASHLAR_TEST_IN_NAMESPACE";
/// An API server cannot publish a loopback address.
const SETTINGS: &str = "[cluster.bootstrap.kubernetes]
    'flags.kube-apiserver.endpoint-reconciler-type' = 'none'
    drift_interval = '1s'
    api_address = '192.0.2.100'";

/// Runs the calling test again, in namespaces that end with it, and there runs `script` against a new cluster.
fn run(script: &str) {
    if env::var_os(INSIDE).is_none() {
        let mut again = Command::new("unshare");
        again.args("--user --map-root-user --net --pid --mount-proc --kill-child".split(' '));
        again.arg(env::current_exe().unwrap()).args(["--exact", thread::current().name().unwrap()]);
        let output = again.env(INSIDE, "1").output().unwrap();
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        return assert!(output.status.success() && said.contains("1 passed"), "{said}");
    }
    assert!(Command::new("ip").args(["link", "set", "lo", "up"]).status().unwrap().success());
    let desk = Desk::with_kubernetes();
    let node = desk.found(SETTINGS);
    desk.ok(&format!("cluster nodes --via {} --fingerprint {}", node.address(), node.host.announced_key(0)));
    let (usual, programs) = (desk.command(""), Path::new(env!("CARGO_BIN_EXE_ashlar")).parent().unwrap());
    let mut shell = Command::new("bash");
    shell
        .args(["-euo", "pipefail", "-c", &[include_str!("start.sh"), script].concat()])
        .current_dir(desk.project());
    shell.envs(usual.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell.env("PATH", format!("{}:{}", programs.display(), env::var("PATH").unwrap()));
    shell.env("NODE", node.address().to_string());
    assert!(shell.env("SERVICES", node.host.path("/var/lib/services")).status().unwrap().success());
}

#[test]
fn long_a_new_cluster_is_safe_and_a_setting_that_fails_is_undone() {
    run(include_str!("settings.sh"));
}

#[test]
fn long_bundles_take_what_helm_and_kustomize_print_and_run_a_job_once() {
    run(include_str!("bundles.sh"));
}

#[test]
fn long_claims_and_load_balancers_are_served_or_told_why_not() {
    run(include_str!("claims.sh"));
}

#[test]
fn long_names_are_answered_as_coredns_does() {
    run(include_str!("dns.sh"));
}

#[test]
fn long_connections_and_the_address_leave_a_controller_whose_etcd_has_stalled() {
    run(include_str!("failover.sh"));
}
