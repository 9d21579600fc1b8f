//! One machine whose manifest names both roles and no cluster, with a data disk and a chained CNI plugin.

use std::fs::File;

use ashlar_qemu_tests::{Desk, Image};
use ashlar_vm::console;
use serde_json::json;

use crate::site::{Site, is_ready, saved_busybox};

const VM: &str = "test-1";
const MANIFEST: &str = r#"
include = ["jobs", "debug", "kubernetes"]
kernel.cmdline = ["tsc=reliable"]
packages = [{ deb = "containernetworking-plugins", take = ["/usr/lib/cni/tuning"], to = "/usr/lib/own" }]
node.roles = ["kubernetes-controller", "kubernetes-worker"]
node.disks = [{ name = "fast", match = { serial = "DATA" } }]
"#;
/// As Istio's installer does.
const CHAIN: &str = r#"cd /etc/cni/net.d; cp /usr/lib/own/tuning /opt/cni/bin/
    sed -i 's|"type":"ptp"}|&,{"type":"tuning","sysctl":{"net.core.somaxconn":"777"}}|' 10-ashlar.conflist
    grep -q tuning 10-ashlar.conflist"#;

#[test]
fn long_both_roles_make_a_cluster_whose_volumes_can_be_on_a_data_disk() {
    let manifest = format!("images = [{{ from = {} }}]{MANIFEST}", json!(saved_busybox()));
    let mut site = Site::of(Desk::new(Image::with("kubernetes-standalone", &manifest)));
    site.patience *= 3;
    let disk = site.desk.home.path().join("data.raw");
    File::create(&disk).unwrap().set_len(512 << 20).unwrap();
    let drive = format!("if=none,id=data,format=raw,file={}", disk.display());
    let qemu = ["-drive", &drive, "-device", "virtio-blk-pci,drive=data,serial=DATA"];
    let qemu = qemu.map(|word| format!("--qemu-arg={word}")).join(" ");
    site.desk.ok(&format!("vm start {VM} --cpus 1 --memory 3GiB --timeout 900 {qemu}"));
    let said = console::whole(&site.desk.folder(VM));
    let first = said.lines().find(|line| line.starts_with("ashlar: ready")).unwrap();
    assert!(first.contains("kubernetes-controller,kubernetes-worker"), "{first}");
    site.desk.until_ok(&format!("cluster kubeconfig --output kubeconfig --via {VM}"));
    site.until("nodes", "ready", |nodes| is_ready(&nodes["items"][0]));
    site.reached("the node is ready");

    site.on_node(VM, CHAIN);
    site.apply("shop", include_str!("standalone.yaml"), "--wait 10m");
    site.until("pod/keeper-0", "ready", is_ready);
    assert_eq!(site.sh("keeper-0", "cat /proc/sys/net/core/somaxconn"), "777");
    let volumes = || site.on_node(VM, "find /var/mnt/fast /var/lib/kubernetes-volumes -size +1000k || :");
    let name = site.get("pvc/files")["spec"]["volumeName"].as_str().unwrap().to_owned();
    assert_eq!(volumes(), format!("/var/mnt/fast/kubernetes-volumes/{name}"));
    site.reached("a pod has its volume and the chained plugin");

    let old = site.get("pod/keeper-0")["metadata"]["uid"].clone();
    site.desk.ok(&format!("node reboot --node {VM}"));
    site.until("pod/keeper-0", "replaced", |pod| is_ready(pod) && pod["metadata"]["uid"] != old);
    assert_eq!(site.sh("keeper-0", "cat /files/history"), "started\nhook\nstopped\nstarted");
    site.reached("its data has outlived a reboot");

    site.ok("delete statefulset/keeper pvc/files --wait=false");
    site.until("persistentvolumes", "gone", |all| all["items"] == json!([]));
    assert_eq!(volumes(), "");
}
