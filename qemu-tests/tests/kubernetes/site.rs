//! A cluster of VMs with the kubernetes layer, and the real `kubectl`.

use std::fs;
use std::os::unix::fs::symlink;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use ashlar_qemu_tests::{Desk, Image, PATIENCE, eventually, succeed, within};
use serde_json::{Value, json};

pub type Check = (&'static str, fn(&Site));

pub struct Site {
    pub desk: Desk,
    /// For an object to reach a state.
    pub patience: Duration,
    started: Instant,
}

pub fn tools() -> std::path::PathBuf {
    let home = || Path::new(&std::env::var_os("HOME").unwrap()).join(".cache");
    std::env::var_os("XDG_CACHE_HOME").map_or_else(home, Into::into).join("ashlar-tools")
}

/// Writes an image of busybox as `docker save` would, with GNU tar.
fn save_busybox(to: &Path) {
    let work = tempfile::tempdir().unwrap();
    let (root, busybox) = (work.path().join("root"), tools().join("busybox"));
    fs::create_dir_all(root.join("bin")).unwrap();
    fs::copy(&busybox, root.join("bin/busybox")).expect("`make test` fetches busybox");
    let programs = succeed(Command::new(&busybox).arg("--list"));
    programs
        .lines()
        .filter(|it| *it != "busybox")
        .for_each(|it| symlink("busybox", root.join("bin").join(it)).unwrap());
    ["lib", "lib64"].iter().for_each(|it| symlink(format!("usr/{it}"), root.join(it)).unwrap());
    let run = |line: &str| succeed(Command::new("sh").args(["-c", line]).current_dir(work.path()));
    let tar = "tar --sort=name --mtime=@0 --owner=0 --group=0 -c";
    let hash = run(&format!("{tar} -C root . | tee layer.tar | sha256sum"));
    let layers = json!({"type": "layers", "diff_ids": [format!("sha256:{}", &hash[..64])]});
    let config =
        json!({"architecture": "amd64", "os": "linux", "config": {"Env": ["PATH=/bin"]}, "rootfs": layers});
    let manifest =
        json!([{"Config": "config.json", "RepoTags": ["example.test/busybox:1"], "Layers": ["layer.tar"]}]);
    fs::write(work.path().join("config.json"), config.to_string()).unwrap();
    fs::write(work.path().join("manifest.json"), manifest.to_string()).unwrap();
    run(&format!("{tar} -f saved.tar manifest.json config.json layer.tar"));
    if fs::read(to).ok() != fs::read(work.path().join("saved.tar")).ok() {
        fs::copy(work.path().join("saved.tar"), to).unwrap();
    }
}

pub fn saved_busybox() -> std::path::PathBuf {
    let archive = Path::new(env!("CARGO_TARGET_TMPDIR")).join("busybox.tar");
    save_busybox(&archive);
    archive
}

/// `more` is TOML for the end of the manifest's top level.
pub fn image(label: &str, more: &str) -> Image {
    image_with(label, "", "", more)
}

/// `layers` are more items for `include`, and `settings` more lines for Kubernetes's.
pub fn image_with(label: &str, layers: &str, settings: &str, more: &str) -> Image {
    let (top, tables) = include_str!("manifest.toml").split_once("\n\n").unwrap();
    let tables = tables.replace("domain =", &format!("{settings}\ndomain ="));
    let top = top.replace("\"kubernetes\"]", &format!("\"kubernetes\", {layers}]"));
    Image::with(
        label,
        &format!("images = [{{ from = {} }}]\n{top}\n{more}\n{tables}", json!(saved_busybox())),
    )
}

impl Site {
    pub fn of(desk: Desk) -> Self {
        Self { desk, patience: PATIENCE, started: Instant::now() }
    }

    pub fn up(nodes: u8) -> Self {
        Self::up_with(image("kubernetes", ""), nodes)
    }

    pub fn up_with(image: Image, nodes: u8) -> Self {
        Self::up_by(image, &format!("--nodes {nodes}"))
    }

    /// `options` are for `cluster up`.
    pub fn up_by(image: Image, options: &str) -> Self {
        let site = Self::of(Desk::new(image));
        site.desk.ok(&format!("cluster up {options} --cpus 1 --timeout 900"));
        site.desk.ok("cluster kubeconfig --output kubeconfig");
        site.reached("the cluster is up");
        site
    }

    pub fn reached(&self, what: &str) {
        eprintln!("{:4} s: {what}", self.started.elapsed().as_secs());
    }

    pub fn id(&self, vm: &str) -> String {
        self.desk.json(&format!("cluster describe {vm}"))["id"].as_str().unwrap().into()
    }

    pub fn kubectl(&self, line: &str) -> Command {
        let mut command = Command::new(tools().join("bin/kubectl"));
        command.env_clear().env("HOME", self.desk.home.path()).current_dir(self.desk.home.path());
        command.args(["--kubeconfig=kubeconfig", "--namespace=shop"]).args(line.split_whitespace());
        command
    }

    pub fn ok(&self, line: &str) -> String {
        succeed(&mut self.kubectl(line))
    }

    /// Null if there is none, or no answer.
    pub fn get(&self, what: &str) -> Value {
        let output =
            self.kubectl(&format!("get {what} --output=json --request-timeout=30s")).output().unwrap();
        serde_json::from_slice(&output.stdout).unwrap_or_default()
    }

    pub fn until(&self, what: &str, state: &str, holds: impl Fn(&Value) -> bool) -> Value {
        within(self.patience, &format!("{what} to be {state}"), || {
            Some(self.get(what)).filter(&holds).or_else(|| {
                std::thread::sleep(Duration::from_secs(2));
                None
            })
        })
    }

    /// Runs `script` in a pod until it succeeds.
    pub fn sh(&self, pod: &str, script: &str) -> String {
        eventually(script, || {
            let output =
                self.kubectl(&format!("exec {pod} -- timeout 30 sh -ec")).arg(script).output().unwrap();
            eprint!("{}", String::from_utf8_lossy(&output.stderr));
            output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().into())
        })
    }

    /// Runs `script` as root on a node.
    pub fn on_node(&self, vm: &str, script: &str) -> String {
        succeed(self.desk.command(&format!("node exec --node {vm} -- sh -ec")).arg(script)).trim().into()
    }

    /// Runs every check, whether or not an earlier one has failed.
    pub fn check_each(&self, checks: &[Check]) {
        let has_failed = |(name, check): &&Check| {
            let outcome = catch_unwind(AssertUnwindSafe(|| check(self)));
            self.reached(&format!("{name}: {}", if outcome.is_ok() { "works" } else { "FAILED" }));
            outcome.is_err()
        };
        assert_eq!(Vec::from_iter(checks.iter().filter(has_failed).map(|(name, _)| *name)), [""; 0]);
    }

    /// Stores a bundle of one file.
    pub fn apply(&self, name: &str, yaml: &str, flags: &str) {
        let folder = self.desk.home.path().join(name);
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("all.yaml"), yaml).unwrap();
        self.desk.ok(&format!("cluster apply {name} {name} {flags}"));
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for line in ["get nodes,pods --output=wide", "get events"] {
                let output = self.kubectl(&format!("{line} --request-timeout=30s")).output().unwrap();
                eprintln!("{}", String::from_utf8_lossy(&output.stdout));
            }
            eprintln!("{}", self.desk.json("cluster events"));
        }
    }
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn is_ready(object: &Value) -> bool {
    list(&object["status"]["conditions"]).iter().any(|it| it["type"] == "Ready" && it["status"] == "True")
}
