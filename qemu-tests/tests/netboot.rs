//! Network boots, with the commands of docs/netboot.md, in namespaces of the tests' own.
//!
//! ```text
//! machine ─ switch (10.0.1.1, the site's dnsmasq) ─ eth0 (10.0.1.2, `ashlar netboot`, in a namespace apart)
//! ```

#[path = "firmware/nvram.rs"]
#[allow(dead_code)]
mod nvram;
#[path = "network/site.rs"]
#[allow(dead_code)]
mod site;

use std::fs::{self, File};
use std::net::UdpSocket;
use std::os::unix::fs::FileExt;
use std::process::Command;

use ashlar_formats::netboot::option;
use ashlar_formats::network::Mac;
use ashlar_formats::network::dhcp4::{Message, kind};

use ashlar_formats::units::GIB;
use ashlar_qemu_tests::{
    Boot, Bus, Guest, Image, Network, REAL_CPU, Running, Vm, eventually, guide, shell, succeed,
};
use ashlar_vm::{console, disk};

use self::site::{Site, ip, isolated};

const MAC: &str = "52:54:00:12:34:56";
const UUID: &str = "4c4c4544-0042-3510-8054-b4c04f4d3232";
const SITE_DHCP: &str = "dhcp-range=10.0.1.50,10.0.1.59 port=0";
/// Whether Secure Boot is on, and what /var is.
const FACTS: &str = "echo $(hostname) $(cat /sys/firmware/efi/efivars/SecureBoot-* | tail -c1 | od -An -tu1) \
                     $(awk '$2 == \"/var\" { print $3 }' /proc/mounts)";

/// A machine with no disk that boots from the network first. Its folder holds a copy of the project.
fn machine(image: &Image, card_options: &str) -> Vm {
    ip("link add switch up type bridge");
    ip("address add 10.0.1.1/24 dev switch");
    ip("tuntap add port mode tap");
    ip("link set port master switch up");
    let mut vm = Vm::diskless(image);
    vm.machine.network = Network::None;
    vm.add(&["-netdev", "tap,id=port,ifname=port,script=no,downscript=no"]);
    vm.add(&["-device", &format!("virtio-net-pci,netdev=port,mac={MAC},bootindex=1{card_options}")]);
    copy_project(&vm, image);
    vm
}

/// The same, on a switch that also has VLAN 10.
fn trunked_machine(site: &Site, image: &Image) -> Vm {
    let mut vm = Vm::diskless(image);
    vm.machine.network = Network::None;
    site.switch(&mut vm, &["port"], |_| ());
    vm.add(&["-device", &format!("virtio-net-pci,netdev=port,mac={MAC},bootindex=1,romfile=")]);
    copy_project(&vm, image);
    vm
}

fn copy_project(vm: &Vm, image: &Image) {
    let project = ["ashlar.toml", "ashlar.lock", "keys"].map(|name| image.dir.join(name));
    succeed(Command::new("cp").arg("-r").args(project).arg(vm.folder.path()));
    for name in ["db1", "web1", "node"] {
        fs::write(vm.path(&format!("{name}.toml")), format!("hostname = '{name}'\nroles = ['probe']"))
            .unwrap();
    }
}

/// Runs the guide's first commands, with `options` added. The server ends with the test's namespaces.
#[expect(clippy::zombie_processes)]
fn serve(vm: &Vm, options: &str) {
    let commands = guide("netboot.md", "sh")[0].trim_end().replace("sudo ", "");
    let plug_in = "ip link add eth0 type veth peer name uplink netns 1; ip address add 10.0.1.2/24 dev eth0
                   ip link set eth0 up; nsenter --net=/proc/1/ns/net ip link set uplink master switch up";
    let mut command = shell(vm.folder.path(), "exec unshare --net bash -ec \"$SCRIPT\"");
    command.env("SCRIPT", format!("{plug_in}\n{commands} {options}"));
    command.stderr(File::create(vm.path("server.log")).unwrap()).spawn().unwrap();
    logged(vm, &["Serving test 1 on eth0"]);
}

/// Waits until the server has shown `steps`, in that order.
fn logged(vm: &Vm, steps: &[&str]) {
    eventually(&format!("the server to show {steps:?}"), || {
        let log = fs::read_to_string(vm.path("server.log")).unwrap();
        assert!(!log.contains("error: "), "{log}");
        steps.iter().try_fold(&log[..], |rest, step| Some(rest.split_once(step)?.1))?;
        println!("{log}");
        Some(())
    });
}

fn list_machines(vm: &Vm) {
    fs::write(vm.path("netboot.toml"), &guide("netboot.md", "toml")[0]).unwrap();
}

#[test]
fn pxe_runs_a_machine_from_memory_and_a_changed_root_is_refused() {
    isolated(Image::standard, |site, other| {
        let mut vm = machine(&other.image, ",romfile=");
        let disk = vm.add_blank("untouched", GIB, Bus::Virtio).path.clone();
        let _dhcp = site.dnsmasq(SITE_DHCP);
        serve(&vm, "");
        let mut guest = vm.boot_ready();
        assert!(guest.sh(FACTS).ends_with(" 1 tmpfs"));
        logged(&vm, &[MAC, "asking by PXE", "boot.efi by TFTP", "root.img by HTTP", "verified", "ready"]);
        drop(guest);
        succeed(Command::new("cmp").args(["-n", "8M", "/dev/zero"]).arg(disk));

        let root = File::options().write(true).open(vm.path("out/netboot/root.img")).unwrap();
        root.write_all_at(b"changed", 3 << 20).unwrap();
        disk::unpack_uki(&vm.path("out/netboot/boot.efi"), vm.folder.path()).unwrap();
        (vm.machine.boot, vm.machine.tpm) = (Boot::Direct, false);
        assert!(vm.boot().failed().contains("not the one that was signed"));
        logged(&vm, &["failed      refused the root"]);
    });
}

#[test]
fn pxe_installs_a_listed_machine_with_its_config() {
    isolated(Image::standard, |site, other| {
        let mut vm = machine(&other.image, ",romfile=");
        vm.add_blank("target", 8 * GIB, Bus::Virtio).boot_order = Some(2);
        let _dhcp = site.dnsmasq(SITE_DHCP);
        list_machines(&vm);
        serve(&vm, "");
        eventually("the server to answer a stranger", || {
            let url = format!("http://10.0.1.2:7480/machines/{}.json", MAC.replace(':', "-"));
            let answer = Command::new("curl")
                .args(["--silent", "--noproxy", "*", "--include", &url])
                .output()
                .unwrap();
            answer.status.success().then(|| assert!(answer.stdout.starts_with(b"HTTP/1.1 403")))
        });
        let mut guest = vm.boot_ready();
        assert_eq!(guest.sh(FACTS), "db1 1 ext4");
        logged(&vm, &["firmware: UEFI", "driver: the installed", "TPM: a trial", "room: ", "installing"]);
        assert_eq!(guest.sh("head -c4 /dev/vda4"), "LUKS");
        logged(&vm, &["has not booted as that machine", "install, with db1.toml", "installing", "installed"]);
    });
}

const TRUNK: &str = r#"
[network.links]
trunk = { bond = { mode = "active-backup", members = [{ driver = "virtio_net" }] }, dhcp4 = false, slaac = false }
data = { vlan = { parent = "trunk", id = 10 }, addresses = ["10.0.10.5/24"] }
"#;

#[test]
fn long_an_installer_is_watched_and_answered_from_a_desk_and_ends_on_its_configs_vlan() {
    isolated(Image::standard, |site, other| {
        let mut vm = trunked_machine(&site, &other.image);
        vm.add_blank("spare", 8 * GIB, Bus::Virtio);
        vm.add_blank("target", 8 * GIB, Bus::Virtio).boot_order = Some(2);
        let _dhcp = site.dnsmasq("dhcp-range=10.0.1.50,10.0.1.50 port=0");
        fs::write(vm.path("node.toml"), format!("roles = ['probe']\n{TRUNK}")).unwrap();
        serve(&vm, "--install --node-config node.toml");
        let mut guest = vm.boot();
        assert!(guest.failed().contains("vda and vdb are all blank"));

        let key = guest.fingerprint();
        logged(&vm, &["10.0.1.50        listening", &key]);
        let node = |line: &str| {
            shell(vm.folder.path(), &format!("ashlar node {line} --node 10.0.1.50 --fingerprint {key}"))
        };
        let status = succeed(&mut node("status"));
        for text in
            ["waiting for `ashlar node answer`", "serial target): blank", "type the name of a blank disk"]
        {
            assert!(status.contains(text), "{status}");
        }
        assert!(!status.contains("probe"), "{status}");
        assert!(succeed(&mut node("disks")).contains("spare"));
        assert!(succeed(&mut node("logs init")).contains("installer: this machine has these disks"));
        Running::start(&mut node("apply node.toml")).fails("this is the installer");
        Running::start(&mut node("answer boot vdb")).fails("vdb holds no installation");
        succeed(&mut shell(vm.folder.path(), "ashlar node certificate admin --admin"));
        Running::start(&mut node("answer vda --certificate admin.key")).fails("only the owner's key");
        succeed(&mut node("answer vdb"));

        logged(&vm, &["installing", "serial target", "installed"]);
        assert!(guest.ready().contains("address=10.0.10.5"));
        guest.sh("ping -c1 -W20 10.0.10.1");
        succeed(Command::new("cmp").args(["-n", "8M", "/dev/zero"]).arg(vm.path("spare.raw")));
    });
}

/// The UKI is started directly, as firmware that is set to a VLAN would have started it.
#[test]
fn long_init_finds_its_server_on_a_vlan_that_the_manifest_names() {
    isolated(Image::standard, |site, other| {
        let mut vm = trunked_machine(&site, &other.image);
        let manifest = fs::read_to_string(vm.path("ashlar.toml")).unwrap();
        fs::write(vm.path("ashlar.toml"), manifest + &TRUNK.replace("[network", "[node.network")).unwrap();
        let script =
            "exec ashlar netboot --interface untagged --dhcp-range 10.0.10.50-10.0.10.50 2> server.log";
        fs::write(vm.path("server.log"), "").unwrap();
        let _server = Running::start(&mut shell(vm.folder.path(), script));
        logged(&vm, &["Serving"]);
        disk::unpack_uki(&vm.path("out/netboot/boot.efi"), vm.folder.path()).unwrap();
        (vm.machine.boot, vm.machine.tpm) = (Boot::Direct, false);
        let mut guest = vm.boot();
        assert!(guest.ready().contains("address=10.0.10.5 "));
        assert_eq!(guest.sh("ls /sys/class/net | grep -v bond | xargs"), "data eth0 lo trunk");
        logged(&vm, &["10.0.10.50       verified", "10.0.10.5        ready"]);
    });
}

#[test]
fn long_firmware_that_never_fetches_by_http_is_told_to_use_pxe() {
    isolated(Image::standard, |_, other| {
        let vm = machine(&other.image, "");
        serve(&vm, "");
        let mut request = Message::new(kind::DISCOVER, 1, MAC.parse().unwrap());
        request.options.insert(option::VENDOR_CLASS, "HTTPClient:Arch:00016".into());
        let socket = UdpSocket::bind("10.0.1.1:68").unwrap();
        eventually("the request to arrive", || {
            socket.send_to(&request.encode(), "10.0.1.2:67").ok()?;
            fs::read_to_string(vm.path("server.log")).unwrap().contains("asking by HTTP boot").then_some(())
        });
        logged(&vm, &["stalled", "allows only HTTPS, boot it by PXE"]);
    });
}

#[test]
fn long_http_boot_needs_no_other_server() {
    isolated(Image::standard, |_, other| {
        let mut vm = machine(&other.image, ",romfile=");
        vm.machine.tpm = false;
        vm.add(&["-uuid", UUID]);
        for version in [4, 6] {
            vm.add(&["-fw_cfg", &format!("name=opt/org.tianocore/IPv{version}PXESupport,string=no")]);
        }
        list_machines(&vm);
        serve(&vm, "--dhcp-range 10.0.1.80-10.0.1.80");
        let mut guest = vm.boot();
        assert!(guest.ready().contains("address=10.0.1.80"));
        assert_eq!(guest.sh(FACTS), "web1 1 tmpfs");
        logged(&vm, &[&format!("HTTP boot (UUID {UUID})"), "boot.efi by HTTP", "with web1.toml", "ready"]);
    });
}

#[test]
fn long_a_diskless_real_machine_makes_no_plain_volume_until_its_config_says_so() {
    isolated(Image::standard, |site, other| {
        let mut vm = machine(&other.image, ",romfile=");
        vm.add(&REAL_CPU);
        let data = vm.add_blank("data", GIB, Bus::Virtio).path.clone();
        let config = "roles = ['probe']\n[[disks]]\nname = 'data'\nmatch.serial = 'data'\n";
        vm.give_config(config);
        let _dhcp = site.dnsmasq(SITE_DHCP);
        serve(&vm, "");

        // Even a TPM and Secure Boot are no help: there is no state volume to keep a key.
        let mut guest = vm.boot();
        guest.expect("Secure Boot on");
        let failure = guest.failed();
        assert!(failure.contains("it would stay unencrypted or weakly sealed"), "{failure}");
        succeed(Command::new("cmp").args(["-n", "8M", "/dev/zero"]).arg(data));

        fs::write(vm.path("plain.toml"), format!("{config}encryption = 'auto'")).unwrap();
        let address = console::address(vm.folder.path()).unwrap().to_string();
        let mut apply = vm.ashlar();
        apply.args(["node", "apply", "--node", &address, "--fingerprint", &guest.fingerprint()]);
        succeed(apply.arg(vm.path("plain.toml")));
        guest.ready();
        assert_eq!(guest.sh("awk '$2 == \"/var/mnt/data\" { print $1 }' /proc/mounts"), "/dev/vda1");
    });
}

fn reboot(guest: &mut Guest) {
    guest.sh("sync; (sleep 1; reboot -f) > /dev/null 2>&1 &");
    guest.ready();
}

#[test]
fn long_a_diskless_machine_runs_no_role_until_its_keys_are_enrolled() {
    isolated(Image::standard, |site, other| {
        let vm = machine(&other.image, ",romfile=");
        vm.enter_setup_mode();
        let _dhcp = site.dnsmasq(SITE_DHCP);
        let config = fs::read_to_string(vm.path("node.toml")).unwrap();
        fs::write(vm.path("node.toml"), format!("secure_boot.enrol = true\n{config}")).unwrap();
        serve(&vm, "--node-config node.toml");
        let mut guest = vm.boot();
        logged(&vm, &["enrolling"]);
        guest.expect("ashlar: rebooting");
        let said = guest.console();
        assert!(!said.contains("ashlar: ready") && !said.contains("ashlar: service"), "{said}");
        guest.ready();
        assert_eq!(guest.sh(FACTS), "node 1 tmpfs");
    });
}

#[test]
fn long_keys_are_enrolled_after_installing_and_an_installed_machine_is_not_installed_again() {
    isolated(Image::standard, |site, other| {
        let mut vm = machine(&other.image, ",romfile=");
        vm.add_blank("target", 8 * GIB, Bus::Virtio).boot_order = Some(2);
        vm.enter_setup_mode();
        let _dhcp = site.dnsmasq(SITE_DHCP);
        serve(&vm, "--install --node-config node.toml");
        let mut guest = vm.boot();
        logged(&vm, &["installed"]);
        guest.expect("keys successfully enrolled");
        guest.ready();
        assert_eq!(guest.sh(&format!("echo kept > /var/marker; {FACTS}")), "node 1 ext4");
        for _ in 0..2 {
            reboot(&mut guest);
            assert_eq!(guest.sh("cat /var/marker"), "kept");
        }
        logged(&vm, &["installed", "asking by PXE", "asking by PXE"]);
    });
}

/// The commands of docs/cluster.md for real machines.
#[test]
fn long_flashed_and_netbooted_machines_form_a_cluster() {
    let image = || {
        let manifest = "include = ['jobs', 'cluster']\nnode.cluster.bootstrap.election_timeout = '5s'";
        Image::with("fleet", manifest)
    };
    isolated(image, |site, other| {
        let mut netbooted = machine(&other.image, ",romfile=");
        netbooted.add_blank("target", 8 * GIB, Bus::Virtio).boot_order = Some(2);
        let _dhcp = site.dnsmasq(SITE_DHCP);
        let desk = |line: &str| succeed(&mut shell(netbooted.folder.path(), &format!("ashlar {line}")));
        let flashed = |name: &str, number: u8| {
            let mut vm = Vm::diskless(&other.image);
            ip(&format!("tuntap add {name} mode tap"));
            ip(&format!("link set {name} master switch up"));
            vm.machine.network = Network::None;
            vm.add(&["-netdev", &format!("tap,id=port,ifname={name},script=no,downscript=no")]);
            vm.add(&[
                "-device",
                &format!("virtio-net-pci,netdev=port,mac=52:54:00:00:00:0{number},romfile="),
            ]);
            vm.add_blank("target", 8 * GIB, Bus::Virtio).boot_order = Some(1);
            vm.add_blank("stick", GIB, Bus::Virtio).boot_order = Some(2);
            desk(&format!("flash {} --yes --node-config {name}.toml", vm.path("stick.raw").display()));
            vm
        };

        desk("cluster bootstrap --output first.toml");
        let first = flashed("first", 1);
        let mut founder = first.boot();
        founder.expect("[curator] serving");
        let address = founder.sh("ip -4 -o address show eth0 | awk -F'[ /]+' '{ print $4 }'");
        let via = format!("--via {address} --fingerprint {}", founder.fingerprint());
        desk(&format!(
            "cluster ticket {via} --uses 2 --approve --role probe --label way=ticket --output join.toml"
        ));
        let second = flashed("join", 2);
        serve(&netbooted, "--install --node-config join.toml");
        let mut joiners = [second.boot(), netbooted.boot()];

        let config = fs::read_to_string(netbooted.path("join.toml")).unwrap().parse::<toml::Table>().unwrap();
        let secret = config["cluster"]["join"]["ticket"].as_str().unwrap().split_once('.').unwrap().1;
        for guest in &mut joiners {
            guest.expect("erased the used ticket on the ESP");
            assert_eq!(guest.sh("head -c4 /dev/vda4"), "LUKS");
        }
        for vm in [&second, &netbooted] {
            let esp = format!("{}@@1M", vm.path("target.raw").display());
            let kept = succeed(Command::new("mtype").args(["-i", &esp, "::ashlar/node-config.json"]));
            assert!(kept.contains("\"secret\"") && !kept.contains(secret));
        }
        eventually("both to be up", || {
            let nodes: serde_json::Value =
                serde_json::from_str(&desk("cluster nodes --selector way=ticket --json")).ok()?;
            let is_up = |node: &&serde_json::Value| node["state"] == "up" && node["healthy"] == true;
            (nodes.as_array()?.iter().filter(is_up).count() == 2).then_some(())
        });
    });
}

fn machine_without_secure_boot(image: &Image, card_options: &str) -> Vm {
    let mut vm = machine(image, card_options);
    vm.machine.tpm = false;
    vm.enter_setup_mode();
    let manifest = fs::read_to_string(vm.path("ashlar.toml")).unwrap();
    fs::write(vm.path("ashlar.toml"), manifest + "\n[secure_boot]\nenrol = 'never'\n").unwrap();
    vm
}

/// Only without Secure Boot does the stub look at what it is passed.
#[test]
fn long_a_pxe_entry_with_optional_data_boots() {
    isolated(Image::standard, |site, other| {
        let vm = machine_without_secure_boot(&other.image, ",romfile=,addr=0x10");
        nvram::boot_next_by_pxe(&vm, 0x10, MAC.parse::<Mac>().unwrap().0, b"RC");
        let _dhcp = site.dnsmasq(SITE_DHCP);
        serve(&vm, "");
        let mut guest = vm.boot();
        let entry = guest.expect("starting Boot");
        assert!(entry.contains("\"Vendor\"") && entry.contains("IPv4("), "{entry}");
        guest.ready();
        assert!(guest.sh(FACTS).ends_with(" 0 tmpfs"));
        assert_eq!(guest.console().matches("starting Boot").count(), 1, "another entry took over");
        logged(&vm, &["asking by PXE", "boot.efi by TFTP", "ready"]);
    });
}

/// The card's option ROM is iPXE. Nothing signs it, so Secure Boot is off.
fn ipxe_machine(image: &Image) -> Vm {
    machine_without_secure_boot(image, "")
}

#[test]
fn long_ipxe_is_given_a_script() {
    isolated(Image::standard, |site, other| {
        let vm = ipxe_machine(&other.image);
        let _dhcp = site.dnsmasq(SITE_DHCP);
        serve(&vm, "");
        assert!(vm.boot_ready().sh(FACTS).ends_with(" 0 tmpfs"));
        logged(&vm, &["asking by iPXE", "boot.efi by HTTP", "ready"]);
    });
}

#[test]
fn long_a_sites_ipxe_menu_may_have_loaded_an_image_before_our_script() {
    isolated(Image::standard, |site, other| {
        let vm = ipxe_machine(&other.image);
        fs::write(
            vm.path("menu.ipxe"),
            "#!ipxe\nimgfetch ashlar.toml\nchain http://10.0.1.2:7480/boot.ipxe\n",
        )
        .unwrap();
        let menu =
            format!("enable-tftp tftp-root={} dhcp-boot=tag:menu,menu.ipxe", vm.folder.path().display());
        let _dhcp = site.dnsmasq(&format!("{SITE_DHCP} dhcp-userclass=set:menu,iPXE {menu}"));
        serve(&vm, "");
        vm.boot_ready();
        assert!(site.count("ashlar.toml to 10.0.1.") > 0, "the menu did not run");
    });
}

#[test]
fn long_the_examples_boot_a_machine_from_dnsmasq_and_nginx() {
    isolated(Image::standard, |site, other| {
        let vm = machine(&other.image, ",romfile=");
        let folder = vm.path("ashlar").display().to_string();
        let here = |text: &str| text.replace("/srv/ashlar", &folder).replace("192.0.2.10", "10.0.1.1");
        succeed(&mut shell(vm.folder.path(), &here(&guide("netboot.md", "sh")[1])));
        let example = |name: &str| here(&fs::read_to_string(format!("{folder}/examples/{name}")).unwrap());

        fs::write(vm.path("dnsmasq.conf"), example("dnsmasq.conf")).unwrap();
        let _dhcp = site.dnsmasq(&format!("{SITE_DHCP} conf-file={}", vm.path("dnsmasq.conf").display()));
        let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|it| format!("{it}_temp_path .;"))
            .concat();
        let settings = format!(
            "user root; master_process off; pid nginx.pid; events {{}} http {{ access_log off; {paths}\n{} }}",
            example("nginx.conf")
        );
        fs::write(vm.path("nginx.conf"), settings).unwrap();
        succeed(&mut shell(
            vm.folder.path(),
            "nginx -p \"$PWD\" -e nginx.log -c nginx.conf > /dev/null 2>&1",
        ));
        assert_eq!(vm.boot_ready().sh(FACTS), "node 1 tmpfs");
    });
}
