//! One machine with what add-ons ask of a node: paths, modules, limits, each kind of volume, addresses and gVisor.

use ashlar_qemu_tests::eventually;
use serde_json::Value;

use crate::site::{self, Site, is_ready};

const VM: &str = "test-1";
const SETTINGS: &str = "load_balancer_range = '10.0.2.200-10.0.2.209'";
const MANIFEST: &str = r#"
[[packages]]
deb = "kmod"
take = ["/usr/bin/kmod"]
[[packages]]
deb = "nfs-ganesha-mem"
whole = true
[[packages]]
deb = "nfs-ganesha"
whole = true
[[files]]
to = "/opt/own/note"
text = "from the image"
[[files]]
to = "/etc/nfs.test"
text = """
NFS_CORE_PARAM { Protocols = 4; Enable_NLM = false; Enable_RQUOTA = false; Enable_UDP = false; }
NFSV4 { Graceless = true; RecoveryRoot = "/var/lib/services/nfs"; }
NFS_KRB5 { Active_krb5 = false; }
MEM { Inode_Size = 65536; }
EXPORT { Export_Id = 1; Path = /export; Pseudo = /export; Access_Type = RW; Squash = none; SecType = sys; FSAL { Name = MEM; } }
"""
[roles.nfs.services.nfs]
command = ["/usr/bin/ganesha.nfsd", "-F", "-f", "/etc/nfs.test", "-L", "STDERR", "-N", "WARN", "-p", "/run/nfs.pid"]
privileged = true
"#;

fn paths_modules_and_limits(site: &Site) {
    site.until("pod/agent", "ready", is_ready);
    assert_eq!(
        site.sh("agent", "touch /opt/a /flex/.a; test -c /dev/net/tun; cat /etc/machine-id").len(),
        32
    );
    site.sh(
        "agent",
        "ln -sf /usr/bin/kmod /modprobe; /modprobe ipt_rpfilter; grep ipt_rpfilter /proc/modules",
    );
    assert_eq!(
        site.sh("agent", "cd /proc/sys; cat fs/inotify/max_user_instances kernel/pid_max"),
        "8192\n4194304"
    );
    let on_node = "cat /opt/own/note; ! touch /opt/own/note; echo; ls /dev/disk/by-id >&2
        cat /sys/fs/cgroup/kubepods/besteffort/pod*/pids.max | uniq
        for name in etcd kube-apiserver containerd; do cat /proc/$(pidof $name)/oom_score_adj; done | uniq";
    assert_eq!(site.on_node(VM, on_node), "from the image\n16384\n-999");
}

/// As metrics-server does.
fn a_kubelet_is_reached_by_name_and_by_address(site: &Site) {
    let address = site.get("pod/agent")["status"]["hostIP"].as_str().unwrap().to_owned();
    let curl = "/usr/bin/curl -s --cacert /var/run/secrets/kubernetes.io/serviceaccount/ca.crt";
    for host in [site.id(VM), address] {
        assert_eq!(
            site.sh("agent", &format!("{curl} https://{host}:10250/metrics/resource")),
            "Unauthorized"
        );
    }
}

fn volumes_mount_and_grow(site: &Site) {
    site.until("pod/keeper-0", "ready", is_ready);
    assert_eq!(
        site.sh("keeper-0", "echo block >/dev/raw; blockdev --getsize64 /dev/raw"),
        (16 << 20).to_string()
    );
    site.sh("keeper-0", "dd if=/dev/zero of=/files/filler bs=1M count=40 2>&1 | grep 'No space'");
    site.ok(r#"patch pvc/files --patch {"spec":{"resources":{"requests":{"storage":"96Mi"}}}}"#);
    site.until("pvc/files", "larger", |claim| claim["status"]["capacity"]["storage"] == "96Mi");
    site.sh("keeper-0", "dd if=/dev/zero of=/files/filler bs=1M count=40");
    let taken: u64 = site.on_node(VM, "du -sm /var/lib/kubernetes-volumes | cut -f1").parse().unwrap();
    assert!(taken >= 96 + 16, "volumes hold all their room, not only {taken} MiB");
}

fn nfs_mounts(site: &Site) {
    site.until("pod/shared", "ready", is_ready);
    assert_eq!(
        site.sh("shared", "grep -q '/nfs nfs4' /proc/mounts; echo shared >/nfs/a; cat /nfs/a"),
        "shared"
    );
}

fn ways_in(site: &Site) {
    let address = site.get("pod/keeper-0")["status"]["hostIP"].as_str().unwrap().to_owned();
    for place in [format!("{address}:8080"), "10.0.2.200".into()] {
        assert_eq!(site.sh("agent", &format!("wget -qO- {place}/history")), "started");
    }
    assert!(site.on_node(VM, "ip address").contains("10.0.2.200/32"));
    assert_eq!(site.desk.json(&format!("cluster describe {VM}"))["address"], address);
}

fn gvisor(site: &Site) {
    site.until("pod/sandboxed", "ready", is_ready);
    eventually("its log", || site.ok("logs sandboxed").contains("Starting gVisor").then_some(()));
    assert_eq!(site.sh("sandboxed", "wget -qO- keeper/history; touch /done"), "started");
    let ended = site.until("pod/sandboxed", "failed", |pod| pod["status"]["phase"] == "Failed");
    assert_eq!(ended["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"], 7);
}

fn a_bad_flag_is_undone(site: &Site) {
    site.desk.fails("cluster config set kubernetes.flags.kube-proxy.no-such=1", "kube-proxy does not start");
    site.desk.until(VM, "ready again", |node| node["ready"] == true);
}

fn a_reboot_runs_hooks_and_keeps_data(site: &Site) {
    let container = |pod: &Value| pod["status"]["containerStatuses"][0]["containerID"].clone();
    let old = container(&site.get("pod/keeper-0"));
    site.desk.ok(&format!("node reboot --node {VM}"));
    site.until("nodes", "there", Value::is_object);
    site.until("pod/keeper-0", "started again", |pod| is_ready(pod) && container(pod) != old);
    assert_eq!(
        site.sh("keeper-0", "head -1 /dev/raw; cat /files/history"),
        "block\nstarted\nhook\nstopped\nstarted"
    );
    site.ok("delete statefulset/keeper pvc/files pvc/raw --wait=false");
    site.desk.until(VM, "without volumes", |node| node["volumes"].as_array().is_some_and(Vec::is_empty));
    assert_eq!(site.on_node(VM, "ls /var/lib/kubernetes-volumes"), "");
}

#[test]
fn long_one_machine_has_what_add_ons_need() {
    let image = site::image_with("kubernetes-add-ons", "'gvisor'", SETTINGS, MANIFEST);
    let mut site = Site::up_by(image, "--nodes 1 --memory 3GiB --role kubernetes-worker,nfs");
    site.patience *= 3;
    site.apply("shop", include_str!("add_ons.yaml"), "--drift report --wait 10m");
    site.check_each(&[
        ("paths, modules and limits", paths_modules_and_limits),
        ("the kubelet's names", a_kubelet_is_reached_by_name_and_by_address),
        ("volumes", volumes_mount_and_grow),
        ("ways in", ways_in),
        ("a bad flag", a_bad_flag_is_undone),
        ("NFS", nfs_mounts),
        ("gVisor", gvisor),
        ("a reboot", a_reboot_runs_hooks_and_keeps_data),
    ]);
}
