//! Other people's software on three nodes: PostgreSQL behind an app behind Traefik, installed by helm.
//!
//! The controller also runs the private registry, at an address that only its proxy can reach.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use ashlar_disk::SLOT_A_START;
use ashlar_qemu_tests::{Image, shell, succeed, within};
use ashlar_vm::{Instance, console};
use serde_json::{Value, json};

use crate::site::{self, Site, is_ready, list, tools};

const REGISTRY: &str = "192.0.2.53:5000";
const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 200);
const FRONT: &str = "test-2";
const BACK: &str = "test-3";
/// Three emulated nodes on two cores are too slow for leases, and a lone controller has no use for them.
const SETTINGS: &str = "load_balancer_range = '10.0.2.200-10.0.2.209'
    api_address = '10.0.2.100'
    'flags.kube-controller-manager.leader-elect' = 'false'
    'flags.kube-scheduler.leader-elect' = 'false'";
const MANIFEST: &str = r#"
[[packages]]
deb = "docker-registry"
take = ["/usr/bin/docker-registry"]
[[packages]]
deb = "tinyproxy-bin"
take = ["/usr/bin/tinyproxy"]
[[files]]
to = "/etc/proxy.conf"
text = "Port 3128\nBasicAuth guest open\nLogLevel Connect\n"
[[files]]
to = "/etc/registry.yaml"
text = """
version: 0.1
log: {level: error, accesslog: {disabled: true}}
storage: {filesystem: {rootdirectory: /srv/registry/images}, maintenance: {readonly: {enabled: true}}}
auth: {htpasswd: {realm: shop, path: /srv/registry/users}}
http: {addr: "192.0.2.53:5000", tls: {certificate: /srv/registry/registry.pem, key: /run/credentials/registry/key}}
"""
[roles.site.services.proxy]
command = ["/usr/bin/tinyproxy", "-d", "-c", "/etc/proxy.conf"]
[roles.site.services.registry]
command = ["/usr/bin/sh", "-ec", "/usr/bin/ip address replace 192.0.2.53/32 dev lo; exec docker-registry serve /etc/registry.yaml"]
capabilities = ["net_admin"]
secrets = ["key"]
"#;

fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The folder of the registry's files and its key, which are kept between runs.
fn registry() -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("kubernetes-shop");
    if !folder.join("registry").exists() {
        fs::create_dir_all(&folder).unwrap();
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut make = shell(&folder, include_str!("images.sh"));
        make.env("SLOT", SLOT_A_START.to_string()).env("TOOLS", tools()).env("PORT", port.to_string());
        succeed(make.env("EXAMPLE", source("../examples/shop")));
    }
    folder
}

fn version(number: u8) -> Image {
    let files = format!("[[files]]\nfrom = {}\nto = '/srv/registry'", json!(registry().join("registry")));
    site::image_with(
        &format!("kubernetes-shop-{number}"),
        "",
        SETTINGS,
        &format!("version = '{number}'\n{MANIFEST}\n{files}"),
    )
}

fn give(site: &Site, line: &str, input: &Path) {
    succeed(site.desk.command(line).stdin(File::open(input).unwrap()));
}

/// Calls `place` through the switch's router, which finds the address by ARP as any neighbour would.
fn curl(site: &Site, scheme: &str, place: &str, path: &str) -> Command {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let router = Instance::at(&site.desk.home.path().join("state/ashlar/switches/test"));
    router.monitor_line(&format!("hostfwd_add net tcp:127.0.0.1:{port}-{place}")).unwrap();
    let mut curl = Command::new("curl");
    curl.args(["-fsk", "--noproxy", "*", "--max-time", "40", &format!("{scheme}://127.0.0.1:{port}{path}")]);
    curl
}

fn until_answered(site: &Site, mut curl: Command) -> String {
    within(site.patience, "an answer", || {
        std::thread::sleep(Duration::from_secs(5));
        curl.output().ok().filter(|it| it.status.success()).map(|it| String::from_utf8(it.stdout).unwrap())
    })
}

fn shop(site: &Site) -> Command {
    curl(site, "http", &format!("{ADDRESS}:80"), "/")
}

fn orders(site: &Site) -> String {
    until_answered(site, shop(site))
}

fn only_the_app_reaches_the_database(site: &Site) {
    site.until("pod/stranger-0", "ready", is_ready);
    let call = "wget -qO- app; timeout 10 nc db 5432 </dev/null && echo reached || echo dropped";
    assert!(site.sh("stranger-0", call).ends_with("tea\ndropped"));
}

fn addresses_lead_only_where_they_should(site: &Site) {
    const TIMED_OUT: i32 = 28;
    assert_eq!(
        curl(site, "https", &format!("{ADDRESS}:10250"), "/").status().unwrap().code(),
        Some(TIMED_OUT)
    );
    assert_eq!(until_answered(site, curl(site, "https", "10.0.2.100:6443", "/livez")), "ok");
}

fn the_databases_node_stays_and_reboots(site: &Site) {
    site.desk.fails(&format!("cluster role remove {BACK} kubernetes-worker"), "shop/data-db-0");
    site.desk.ok(&format!("node reboot --node {BACK}"));
    let boots = || console::whole(&site.desk.folder(BACK)).matches("Secure Boot on").count();
    within(site.patience, "a second boot", || (boots() == 2).then_some(()));
    assert_eq!(orders(site), "Orders\ntea\n");
}

fn update(site: &Site) {
    let next = version(2);
    next.build("update");
    succeed(
        site.desk.command("cluster update --allow-outage --health-timeout 20m").arg(next.out("test.update")),
    );
    assert!(list(&site.desk.json("cluster nodes")).iter().all(|node| node["version"] == "2"));
    assert_eq!(orders(site), "Orders\ntea\n");
}

#[test]
fn long_postgresql_behind_an_app_behind_traefik_survives_a_reboot_and_a_rolling_update() {
    let mut site = Site::up_by(version(1), "--nodes 3 --memory 3GiB");
    site.patience *= 4;
    give(&site, "cluster secret set key", &registry().join("registry.key"));
    site.desk.ok("cluster role add test-1 site");
    let proxy = format!("{}:3128", site.id("test-1"));
    let logins =
        format!("kubernetes.credentials.{proxy}=guest:open kubernetes.credentials.{REGISTRY}=reader:sesame");
    let set =
        format!("cluster config set kubernetes.proxy=http://{proxy} kubernetes.certificates.shop=- {logins}");
    give(&site, &set, &registry().join("registry/registry.pem"));
    // One step at a time, or the API server has no processor left to answer with.
    site.until("serviceaccount/default --namespace=default", "there", Value::is_object);
    [FRONT, BACK]
        .iter()
        .for_each(|vm| drop(site.desk.ok(&format!("cluster role add {vm} kubernetes-worker"))));
    site.until("nodes", "ready", |nodes| list(&nodes["items"]).iter().filter(|it| is_ready(it)).count() == 2);
    site.reached("the workers are ready");

    let mut helm = Command::new(tools().join("bin/helm"));
    helm.env_clear().env("HOME", site.desk.home.path()).current_dir(site.desk.home.path());
    helm.args("upgrade --install shop --kubeconfig=kubeconfig --namespace=shop --create-namespace --disable-openapi-validation".split(' '));
    helm.arg(format!("--set=registry={REGISTRY},front={},back={}", site.id(FRONT), site.id(BACK)));
    helm.arg(source("tests/kubernetes/shop/chart"));
    within(site.patience, "helm to succeed", || helm.status().unwrap().success().then_some(()));
    site.reached("helm has installed the chart");
    let are_ready = |pods: &Value| list(&pods["items"]).iter().filter(|pod| is_ready(pod)).count() == 4;
    site.until("pods", "ready", are_ready);
    assert_eq!(
        site.get("service/traefik")["status"]["loadBalancer"]["ingress"][0]["ip"],
        ADDRESS.to_string()
    );
    assert!(console::whole(&site.desk.folder("test-1")).contains(&format!("CONNECT {REGISTRY}")));
    assert_eq!(orders(&site), "Orders\n");
    succeed(shop(&site).args(["--data", "tea"]));
    site.check_each(&[
        ("the policy", only_the_app_reaches_the_database),
        ("the addresses", addresses_lead_only_where_they_should),
        ("a reboot", the_databases_node_stays_and_reboots),
        ("a rolling update", update),
        ("the policy afterwards", only_the_app_reaches_the_database),
    ]);
}
