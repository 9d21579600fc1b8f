//! The lock and the cache, against a mirror on loopback.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::{Arc, Mutex};

use ashlar_image_builder::inputs::Cache;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::{Project, VM, assert_fails, bytes, has, run};

#[derive(Clone, Copy)]
enum Fault {
    CutOff,
    ChangedByte,
}

#[derive(Default)]
struct Traffic {
    requests: usize,
    /// Each spoils the next answer for a path that holds its word.
    faults: Vec<(&'static str, Fault)>,
}

struct Server {
    dir: TempDir,
    url: String,
    traffic: Arc<Mutex<Traffic>>,
}

impl Server {
    fn start() -> Self {
        let (dir, listener) = (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
        let server =
            Self { url: format!("http://{}", listener.local_addr().unwrap()), dir, traffic: Arc::default() };
        let (dir, traffic) = (server.dir.path().to_owned(), server.traffic.clone());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let Some(path) = head.first().and_then(|line| line.split([' ', '?']).nth(1)) else {
                    continue;
                };
                let (status, mut body) =
                    fs::read(dir.join(&path[1..])).map_or((404, Vec::new()), |body| (200, body));
                let head = format!(
                    "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n\r\n",
                    body.len()
                );
                let mut traffic = traffic.lock().unwrap();
                traffic.requests += 1;
                let middle = body.len() / 2;
                match traffic
                    .faults
                    .iter()
                    .position(|(word, _)| path.contains(word))
                    .map(|at| traffic.faults.remove(at).1)
                {
                    Some(Fault::CutOff) => body.truncate(middle),
                    Some(Fault::ChangedByte) => body[middle] ^= 1,
                    None => {}
                }
                let _ = stream.write_all(&[head.as_bytes(), &body].concat());
            }
        });
        server
    }

    fn spoil(&self, word: &'static str, faults: &[Fault]) {
        self.traffic.lock().unwrap().faults = faults.iter().map(|fault| (word, *fault)).collect();
    }

    fn requests(&self) -> usize {
        std::mem::take(&mut self.traffic.lock().unwrap().requests)
    }

    /// A signed archive with the packages that every image needs, and `app`, which needs `libapp`.
    fn publish(&self, version: &str) {
        let script = r#"
            mkdir -p pool package/DEBIAN dists/trixie/main/binary-amd64 dists/trixie/non-free-firmware/binary-amd64
            rm -f pool/*; mkdir -p -m 700 gnupg; export GNUPGHOME=$PWD/gnupg; trap 'gpgconf --kill all' EXIT
            chmod 755 package/DEBIAN
            for name in linux-image-amd64 systemd-boot-efi cryptsetup-bin e2fsprogs libgcc-s1 app libapp perl; do
                { echo "Package: $name"; echo "Version: $1"; echo "Architecture: amd64"; echo "Maintainer: none"
                  [ $name != app ] || echo "Depends: virtual | libapp (>= 1), perl:any"; echo "Description: x"
                } > package/DEBIAN/control
                file=pool/$name-$1.deb; dpkg-deb --root-owner-group -b package $file >&2
                cat package/DEBIAN/control; echo "Filename: $file"; echo "Size: $(stat -c %s $file)"
                echo "SHA256: $(sha256sum < $file | cut -c -64)"; echo
            done > dists/trixie/main/binary-amd64/Packages
            for key in keyring other; do
                [ -f $key.gpg ] || { gpg --batch --passphrase '' --quick-gen-key $key ed25519 sign; gpg --export $key > $key.gpg; }
            done
            cd dists/trixie; : > non-free-firmware/binary-amd64/Packages
            { echo "Codename: trixie"; echo "Date: $(date -Ru)"; echo "Architectures: amd64"
              echo "Components: main non-free-firmware"; echo "SHA256:"
              for file in */*/Packages; do echo " $(sha256sum < $file | cut -c -64) $(stat -c %s $file) $file"; done
            } | gpg --batch -u keyring --clearsign > InRelease"#;
        run(self.dir.path(), "sh", &["-ec", script, "sh", version]);
    }

    fn manifest(&self, keyring: &str, rest: &str) -> String {
        let keyring = self.dir.path().join(keyring);
        format!(
            "{VM}debian = {{ mirror = '{}', security_mirror = 'none', keyring = {keyring:?} }}\n{rest}",
            self.url
        )
    }
}

fn empty_cache(project: &mut Project) {
    let _ = fs::remove_dir_all(project.path("cache"));
    project.cache = Cache::at(project.path("cache"));
}

fn cached(project: &Project) -> usize {
    fs::read_dir(project.path("cache/packages-1")).map_or(0, Iterator::count)
}

#[test]
fn the_lock_holds_versions_until_it_cannot() {
    let (server, mut project) = (Server::start(), Project::new());
    let (base, with_app) =
        (server.manifest("keyring.gpg", ""), server.manifest("keyring.gpg", "[[packages]]\ndeb = 'app'"));
    server.publish("1");
    empty_cache(&mut project);
    project.offline = true;
    assert_fails(project.fetch(&base), &["without --offline"]);
    (project.offline, project.locked) = (false, true);
    assert_fails(project.fetch(&base), &["there is no ashlar.lock"]);
    assert_eq!(server.requests(), 0);

    project.locked = false;
    let first = project.fetch(&base).unwrap().1;
    server.publish("2");
    server.requests();
    assert_eq!(project.fetch(&base).unwrap().1, first);
    project.locked = true;
    assert_fails(project.fetch(&with_app), &["lacks app", "ashlar.toml:6"]);
    assert_eq!(server.requests(), 0);

    empty_cache(&mut project);
    project.offline = true;
    assert_fails(project.fetch(&base), &["cryptsetup-bin is not in the cache"]);
    project.offline = false;
    assert_fails(project.fetch(&base), &["does not have cryptsetup-bin 1"]);
    project.locked = false;
    assert_eq!(project.fetch(&base).unwrap().1.deb["e2fsprogs"].version, "2");
    assert!(project.warnings().contains("moves to the newest packages"));

    // The lists in the cache are still those of version 2.
    server.publish("3");
    let lock = project.fetch(&with_app).unwrap().1;
    assert_eq!(["e2fsprogs", "app", "libapp"].map(|name| &lock.deb[name].version), ["2", "3", "3"]);
    assert!(!lock.deb.contains_key("perl"));
    assert!(!project.fetch(&base).unwrap().1.deb.contains_key("libapp"));

    let text = fs::read_to_string(project.path("ashlar.lock")).unwrap();
    project.write("ashlar.lock", text.replace(&lock.deb["e2fsprogs"].sha256, "../../etc"), 0o644);
    assert_fails(project.fetch(&base), &["ashlar.lock is damaged"]);
    project.write("ashlar.lock", text.replace("format = 1", "format = 2"), 0o644);
    assert_fails(project.fetch(&base), &["format 2"]);
}

#[test]
fn a_broken_package_is_retried_and_never_cached() {
    let (server, mut project) = (Server::start(), Project::new());
    server.publish("1");
    empty_cache(&mut project);
    server.spoil("e2fsprogs", &[Fault::ChangedByte; 20]);
    assert_fails(project.fetch(&server.manifest("keyring.gpg", "")), &["after 4 tries", "e2fsprogs"]);
    assert_eq!((cached(&project), project.path("ashlar.lock").exists()), (4, false));
    project.warnings();

    server.spoil("e2fsprogs", &[Fault::ChangedByte, Fault::CutOff]);
    project.fetch(&server.manifest("keyring.gpg", "")).unwrap();
    assert_eq!(cached(&project), 5);
    assert!(project.warnings().contains("trying again"));
}

#[test]
fn an_archive_signed_by_another_key_is_refused() {
    let (server, mut project) = (Server::start(), Project::new());
    server.publish("1");
    empty_cache(&mut project);
    assert_fails(project.fetch(&server.manifest("other.gpg", "")), &["is not signed"]);
    assert_eq!(cached(&project), 0);
}

fn sha256(path: &Path) -> String {
    hex::encode(Sha256::digest(fs::read(path).unwrap()))
}

#[test]
fn a_url_gives_a_file_or_an_archive_only_with_the_right_hash() {
    let (server, project) = (Server::start(), Project::new());
    // The address makes the bytes new to the cache.
    let script =
        "mkdir -p app-1/share; echo \"#!/bin/sh $1 $$\" > app-1/app; chmod 700 app-1/app; cp app-1/app plain
                  ln app-1/app app-1/share/hard; ln -s app app-1/soft; echo x > app-1/unwanted
                  tar -P --transform 's,.*unwanted,../../escape,' -czf app.tgz app-1";
    run(server.dir.path(), "sh", &["-ec", script, "sh", &format!("{:?}", server.dir.path())]);
    let entry = |file: &str, hash_of: &str, rest: &str| {
        let hash = sha256(&server.dir.path().join(hash_of)).to_uppercase();
        format!("[[packages]]\nurl = '{}/{file}?token=secret'\nsha256 = '{hash}'\n{rest}\n", server.url)
    };
    let manifest = |entries: &str| format!("{VM}{entries}");
    assert_fails(
        project.gather(&manifest(&entry("absent", "plain", "to = '/a'"))),
        &["404", "ashlar.toml:5"],
    );
    assert_fails(project.gather(&manifest(&entry("app.tgz", "plain", "to = '/a'"))), &["its SHA-256 is"]);
    assert_fails(
        project.gather(&manifest(&entry("plain", "plain", "take = ['a']"))),
        &["neither a .deb nor a tar"],
    );

    server.spoil("app.tgz", &[Fault::CutOff, Fault::ChangedByte]);
    let good = entry("plain", "plain", "to = '/opt/'")
        + &entry("app.tgz", "app.tgz", "take = ['*/s*']\nto = '/opt/app'");
    let (contents, packages) = project.gather(&manifest(&good)).unwrap();
    let expected = fs::read(server.dir.path().join("plain")).unwrap();
    for path in ["/opt/plain", "/opt/app/soft", "/opt/app/share/hard"] {
        assert_eq!(
            (bytes(&contents.root, path), contents.root.get(path).unwrap().mode),
            (expected.clone(), 0o755)
        );
    }
    assert!(!has(&contents.root, "escape"));
    assert_eq!(packages.iter().filter(|package| package.source == "url").count(), 2);
    assert!(
        !(fs::read_to_string(project.path("ashlar.lock")).unwrap() + &project.warnings()).contains("secret")
    );

    let entry =
        project.cache.path().join(format!("packages-1/{}-whole", sha256(&server.dir.path().join("plain"))));
    fs::write(entry.join("0"), "changed").unwrap();
    assert_fails(project.gather(&manifest(&good)), &["was damaged"]);
    assert_eq!(bytes(&project.contents(&manifest(&good)).root, "/opt/plain"), expected);
    fs::remove_dir_all(&entry).unwrap();
    fs::remove_dir_all(entry.with_file_name(sha256(&server.dir.path().join("app.tgz")))).unwrap();
}
