//! One machine with another CNI and a registry mirror, and an update that must drain it.

use std::fs;
use std::path::Path;

use ashlar_qemu_tests::{Image, shell, succeed};
use serde_json::json;

use crate::site::{self, Site, is_ready, saved_busybox};

/// The files of a registry that holds busybox as `far:1.oci`. The tag's ending gives the manifest its media type.
const REGISTRY: &str = r#"
    rm -rf registry; mkdir -p registry/v2/far/{blobs,manifests}; cd registry
    printf '/:reader:sesame\n.oci:application/vnd.oci.image.manifest.v1+json\n' >httpd.conf
    cd v2/far
    blob() {
        cat >draft; digest=sha256:$(sha256sum draft | cut -c-64); mv draft blobs/$digest
        echo "{\"mediaType\": \"application/vnd.oci.image.$1\", \"digest\": \"$digest\", \"size\": $(wc -c <blobs/$digest)}"
    }
    layer=$(tar -xOf "$SAVED" layer.tar | blob layer.v1.tar)
    config=$(tar -xOf "$SAVED" config.json | sed 's|"PATH=/bin"|&, "FROM=mirror"|' | blob config.v1+json)
    echo "{\"schemaVersion\": 2, \"config\": $config, \"layers\": [$layer]}" >manifests/1.oci
    cp manifests/1.oci manifests/sha256:$(sha256sum manifests/1.oci | cut -c-64)
"#;

const ROLES: &str = r#"
roles.site.services.mirror.command = ["/usr/bin/httpd", "-f", "-p", "127.0.0.1:5000", "-h", "/srv/registry", "-c", "/srv/registry/httpd.conf"]
roles.site.services.cni = { privileged = true, command = ["/usr/bin/sh", "-c", """
  cp /usr/lib/cni/* /opt/cni/bin/
  echo '{"cniVersion": "1.0.0", "name": "own", "type": "ptp", "ipam": {"type": "host-local", "subnet": "10.77.0.0/24"}}' >/etc/cni/net.d/own.conf && exec sleep 99999"""] }
"#;

fn version(number: u8) -> Image {
    let registry = json!(Path::new(env!("CARGO_TARGET_TMPDIR")).join("registry"));
    let more =
        format!("version = '{number}'\nfiles = [{{ from = {registry}, to = '/srv/registry' }}]\n{ROLES}");
    site::image(&format!("kubernetes-customised-{number}"), &more)
}

#[test]
fn long_another_cni_and_a_mirror_serve_and_an_update_drains_the_worker() {
    succeed(shell(Path::new(env!("CARGO_TARGET_TMPDIR")), REGISTRY).env("SAVED", saved_busybox()));
    let next = version(2);
    next.build("update");
    let site = Site::up_with(version(1), 1);
    site.desk.ok(
        "cluster config set kubernetes.network=none kubernetes.mirrors.example.test=http://127.0.0.1:5000",
    );
    let secret = site.desk.home.path().join("secret");
    fs::write(&secret, "reader:sesame\n").unwrap();
    let mut set = site.desk.command("cluster config set kubernetes.credentials.127.0.0.1:5000=-");
    succeed(set.stdin(fs::File::open(secret).unwrap()));
    site.desk.ok("cluster role add test-1 kubernetes-worker site");
    let workload = include_str!("workload.yaml").replace("replicas: 2", "replicas: 1");
    site.apply("shop", &workload.replace("busybox:1", "far:1.oci"), "--wait 10m");
    let running = || {
        let pods = site.until("pods", "ready", |pods| is_ready(&pods["items"][0]));
        assert!(pods["items"][0]["status"]["podIP"].as_str().unwrap().starts_with("10.77.0."));
        pods["items"][0]["metadata"]["name"].as_str().unwrap().to_owned()
    };
    site.until("nodes", "ready", |nodes| is_ready(&nodes["items"][0]));
    let pod = running();
    assert_eq!(site.sh(&pod, "echo $FROM"), "mirror");
    site.reached("a pod from the mirror runs");

    let update = |flags: &str| {
        let mut command =
            site.desk.command(&format!("cluster update --allow-outage --health-timeout 15m {flags}"));
        command.arg(next.out("test.update"));
        command
    };
    site.ok("create poddisruptionbudget web --selector=app=web --min-available=1");
    let refusal = String::from_utf8(update("--drain-timeout 30s").output().unwrap().stderr).unwrap();
    assert!(refusal.contains("not drained") && refusal.contains("PodDisruptionBudget"), "{refusal}");
    site.until("nodes", "uncordoned", |nodes| {
        is_ready(&nodes["items"][0]) && nodes["items"][0]["spec"]["unschedulable"].is_null()
    });
    assert_eq!(site.sh(&pod, "cat /data/history"), "started");
    site.reached("the budget held");

    site.ok("delete poddisruptionbudget web");
    succeed(&mut update(""));
    let moved = running();
    assert_ne!(moved, pod, "a pod that was evicted is replaced");
    assert_eq!(site.sh(&moved, "cat /data/history"), "started\nstopped\nstarted");
    assert_eq!(site.desk.json("node status --node test-1")["version"], "2");
}
