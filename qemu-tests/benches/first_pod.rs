//! Measures one VM that is a controller and a worker, from power-on to its first pod beside a plain script, and then an update of it.

#[allow(dead_code)]
#[path = "../tests/kubernetes/site.rs"]
mod site;

use std::time::{Duration, Instant};

use ashlar_formats::units::ByteSize;
use ashlar_qemu_tests::{Desk, Image, measure, succeed, within};
use ashlar_vm::console;
use serde_json::{Value, json};

use self::site::{Site, is_ready, saved_busybox};

const VM: &str = "test-1";
const HARDWARE: &str = "--cpus 1 --memory 3GiB";
/// Prints the processor time of each program, with that of its children that have ended.
const PROFILE: &str = r#"cat /proc/[0-9]*/stat 2>/dev/null | sed 's/ (\(.*\)) / \1 /' | awk '
    { name = $2; getline words < ("/proc/" $1 "/cgroup"); sub(".*/", "", words) }
    name == "role-manager" { name = words }
    { ticks[name] += $14 + $15 + $16 + $17 }
    END { for (name in ticks) if (ticks[name] > 150) printf "%.0f %s\n", ticks[name] / 100, name }' | sort -rn | xargs"#;
const POD: &str = "{apiVersion: v1, kind: Pod, metadata: {name: first}, spec: {containers: [
    {name: first, image: 'example.test/busybox:1', command: [sh, -c, 'trap exit TERM; sleep 9999 & wait']}]}}";

fn image(text: &str) -> Image {
    let script = json!(["/usr/bin/sh", "-c", include_str!("plain-kubernetes.sh")]);
    let manifest = format!(
        "include = ['jobs', 'debug', 'kubernetes']\nimages = [{{ from = {} }}]\nfiles = [{{ to = '/etc/note', text = '{text}' }}]
         packages = [{{ deb = 'curl', take = ['/usr/bin/curl'] }}, {{ deb = 'openssl', take = ['/usr/bin/openssl'] }}]
         roles.plain.services.plain = {{ command = {script}, env.POD = {}, privileged = true }}
         kernel.cmdline = ['tsc=reliable']\ndisk.compression = 'zstd'\nnode.roles = []",
        json!(saved_busybox()),
        json!(POD)
    );
    Image::with("kubernetes-figures", &manifest)
}

/// The node's metrics.
fn metrics(desk: &Desk, vm: &str) -> String {
    desk.ok(&format!("node support --node {vm} --output support.tar"));
    let mut tar = std::process::Command::new("tar");
    succeed(tar.args(["-xOf", "support.tar", "--wildcards", "*metrics*"]).current_dir(desk.home.path()))
}

fn metric(all: &str, name: &str) -> u64 {
    all.lines()
        .find_map(|line| line.strip_prefix("ashlar_")?.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
        .unwrap()
}

/// Prints when each of `lines` appears on a VM's console.
fn time_lines(site: &Site, vm: &str, started: Instant, lines: &[(&str, &str)]) {
    for (line, what) in lines {
        within(site.patience, line, || console::whole(&site.desk.folder(vm)).contains(line).then_some(()));
        println!("| {what} | {:.0} s |", started.elapsed().as_secs_f64());
    }
}

fn plain_script(site: &Site) {
    let (desk, started) = (&site.desk, Instant::now());
    std::fs::write(desk.home.path().join("plain.toml"), "roles = ['plain']").unwrap();
    println!("| The plain script, from power-on until | Time |\n|---|---|");
    desk.ok(&format!("vm start test-3 {HARDWARE} --node-config plain.toml"));
    let own =
        ["the API server answers", "the controller manager has started", "a pod runs"].map(|it| (it, it));
    time_lines(site, "test-3", started, &[&[("ashlar: ready", "the script runs")], &own[..]].concat());
    println!("\nCPU-seconds: {}\n", site.on_node("test-3", PROFILE));
    desk.ok("vm kill test-3");
    desk.ok("vm rm test-3");
}

fn first_pod(site: &Site) {
    let (desk, started) = (&site.desk, Instant::now());
    let row = |what: &str| println!("| {what} | {:.0} s |", started.elapsed().as_secs_f64());
    println!("| Ashlar, from power-on until | Time |\n|---|---|");
    std::thread::scope(|scope| {
        scope.spawn(|| desk.ok(&format!("cluster up --nodes 1 --role kubernetes-worker {HARDWARE}")));
        let lines = [
            ("Secure Boot on", "init runs"),
            ("founded a cluster", "/var is made"),
            ("[curator] serving", "etcd answers"),
            ("elected to keep", "the API server answers"),
        ];
        time_lines(site, VM, started, &lines);
        desk.until_ok(&format!("cluster kubeconfig --output kubeconfig --via {VM}"));
        site.apply("first", POD, "");
        // No pod is admitted before this is there.
        site.until("serviceaccount/default --namespace=default", "there", Value::is_object);
        row("the controller manager has started");
        site.until("pod/first --namespace=default", "ready", is_ready);
        row("a pod runs");
    });
    println!("\nCPU-seconds: {}", site.on_node(VM, PROFILE));
}

fn idle_worker(site: &Site) {
    site.desk.ok("cluster up --nodes 2 --cpus 1");
    site.desk.ok("cluster role add test-2 kubernetes-worker");
    site.until(&format!("node/{}", site.id("test-2")), "ready", is_ready);
    std::thread::sleep(Duration::from_secs(30));
    let all = metrics(&site.desk, "test-2");
    let used = metric(&all, "memory_bytes") - metric(&all, "memory_available_bytes");
    println!(
        "\nAn idle worker without pods, its kernel included: {} MB that cannot be freed",
        used / 1_000_000
    );
    site.desk.ok("vm kill test-2");
}

fn update(desk: &Desk) {
    let next = image("a small file, and now a little longer");
    next.build("update");
    let mut command = desk.command(&format!("node update --stage --json --node {VM}"));
    let done: Value = serde_json::from_str(&succeed(command.arg(next.out("test.update")))).unwrap();
    let [root, all, for_root] =
        ["/root_size", "/sent/all", "/sent/for_root"].map(|at| done.pointer(at).unwrap().as_u64().unwrap());
    println!(
        "\nAn update of one small file: {} for a root of {} ({:.2}%), and {} for the UKI",
        ByteSize(for_root),
        ByteSize(root),
        100.0 * for_root as f64 / root as f64,
        ByteSize(all - for_root)
    );
}

fn main() {
    let mut site = Site::of(Desk::new(image("a small file")));
    // A slow host is to be measured, where a test would give up.
    site.patience *= 4;
    let ashlar = || first_pod(&site);
    let rest = || {
        update(&site.desk);
        idle_worker(&site);
    };
    measure::run_parts(&[("plain", &|| plain_script(&site)), ("ashlar", &ashlar), ("then", &rest)]);
}
