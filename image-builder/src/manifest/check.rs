//! The checks on a manifest that need no download. They also tidy stray spaces and letter case away.

use std::collections::BTreeMap;
use std::path::Path;

use ashlar_formats::cluster::CONSENSUS_MEMBER;
use ashlar_formats::cluster::KUBERNETES_CONTROLLER;
use ashlar_formats::kubernetes;
use ashlar_formats::node_config::NodeConfig;
use ashlar_formats::service::{self, CAPABILITIES, ServiceSpec, capability_mask};
use ashlar_formats::text::{NAME_RULE, is_name};
use ashlar_formats::units::{MIB, TIB};

use super::{Error, Files, Kernel, Layer, Links, Manifest, Mode, Package, Place, Source};
use super::{choices, layer_names, nearest, placed};
use crate::containers;

/// x86 allows 2047 bytes. Init's words, the default ones and the firmware's must fit as well.
const MAX_CMDLINE: usize = 1536;
const MAX_PACKAGES: usize = 1000;

type Checked = Result<(), Error>;

fn require(holds: bool, place: &Place, message: &str, help: &str) -> Checked {
    if holds { Ok(()) } else { Err(place.refuse(message, help)) }
}

fn trim(text: &mut String) {
    *text = text.trim().into();
}

fn fold(text: &mut String) {
    *text = text.trim().to_ascii_lowercase();
}

/// Debian's rule. Such a name can never pass for an option or a pattern on apt's command line.
pub fn is_package_name(name: &str) -> bool {
    let plain = |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit();
    (2..=200).contains(&name.len())
        && name.bytes().next().is_some_and(plain)
        && name.bytes().all(|b| plain(b) || b"+-.".contains(&b))
}

fn deb_name(name: &mut String, place: &Place) -> Checked {
    fold(name);
    let help = "write the name alone, such as \"busybox-static\"; ashlar.lock holds the version";
    require(is_package_name(name), place, &format!("{name:?} is not the name of a Debian package"), help)
}

pub fn settings(manifest: &mut Manifest, source: &Source) -> Checked {
    let Manifest { name, version, include, disk, .. } = manifest;
    trim(name);
    require(is_name(name), &source.at("name"), &format!("{name:?} cannot name an image"), NAME_RULE)?;
    trim(version);
    let good = version.len() <= 63
        && version.starts_with(|c: char| c.is_ascii_alphanumeric())
        && version.bytes().all(|b| b.is_ascii_alphanumeric() || b"._+~-".contains(&b));
    let help = "use 1 to 63 letters, digits and . _ + ~ -, such as \"1.4.0\"";
    require(good, &source.at("version"), &format!("{version:?} cannot be a version"), help)?;

    include.iter_mut().for_each(fold);
    for (layer, place) in placed(include, source.at("include")) {
        let known = layer_names();
        let message = format!("there is no layer {layer:?}");
        require(known.contains(&layer.as_str()), &place, &message, &choices(layer, &known))?;
    }

    let known = matches!(disk.sector_size, 512 | 4096);
    require(known, &source.at("disk.sector_size"), "no disk has this sector size", "use 512 or 4096")?;
    if let Some(size) = &mut disk.slot_size {
        let (place, help) = (source.at("disk.slot_size"), "give from \"16MiB\" to \"1TiB\"");
        require((16 * MIB..=TIB).contains(&size.0), &place, &format!("a slot cannot be {size}"), help)?;
        size.0 = size.0.next_multiple_of(MIB);
    }
    let (message, help) = ("only Kubernetes can use container images", "add \"kubernetes\" to include");
    let can_use = manifest.images.is_empty() || manifest.includes(kubernetes::LAYER);
    require(can_use, &source.at("images").key(0), message, help)?;
    let can_use = !manifest.includes(kubernetes::GVISOR_LAYER) || manifest.includes(kubernetes::LAYER);
    require(can_use, &source.at("include"), "only Kubernetes can use gVisor", help)?;
    // A node that joins has no roles of its own, so this one can only be meant to found a cluster.
    let NodeConfig { roles, cluster, .. } = &mut manifest.node;
    if cluster.join.is_none() && roles.iter().any(|role| role == KUBERNETES_CONTROLLER) {
        cluster.bootstrap.get_or_insert_default();
    }
    kernel(&mut manifest.kernel, &source.at("kernel"))
}

fn kernel(kernel: &mut Kernel, place: &Place) -> Checked {
    let both = kernel.deb.is_some() && kernel.image.is_some();
    require(!both, &place.key("image"), "an image has one kernel", "remove deb or image")?;
    let has_other = kernel.deb.is_some() || kernel.image.is_some();
    require(
        !(kernel.source && has_other),
        &place.key("source"),
        "an image has one kernel",
        "remove source, or deb and image",
    )?;
    let unused = !kernel.source && !kernel.config.is_empty();
    require(!unused, &place.key("config"), "only a kernel from source takes options", "add source = true")?;
    let has_no_drivers =
        kernel.source && kernel.hardware == super::Hardware::Generic && kernel.config.is_empty();
    let help = "add hardware = \"vm\", or turn your machines' drivers on in a file that config names";
    require(!has_no_drivers, &place.key("source"), "this kernel has drivers only for virtio machines", help)?;
    let stray = kernel.modules_dir.is_some() && kernel.image.is_none();
    require(!stray, &place.key("modules_dir"), "these modules have no kernel", "name it with image")?;
    kernel.deb.iter_mut().try_for_each(|name| deb_name(name, &place.key("deb")))?;
    for (index, name) in kernel.firmware.iter_mut().enumerate() {
        deb_name(name, &place.key("firmware").key(index))?;
    }
    [&mut kernel.modules, &mut kernel.boot_modules, &mut kernel.load].into_iter().flatten().for_each(trim);
    for (name, place) in placed(&kernel.load, place.key("load")) {
        let plain = name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b));
        let help = "give its name alone; put parameters in cmdline, as \"module.parameter=value\"";
        require(plain, &place, &format!("{name:?} is not the name of a module"), help)?;
    }

    let mut words = Vec::new();
    for (text, place) in placed(&kernel.cmdline, place.key("cmdline")) {
        words.extend(cmdline_words(text).map_err(|(message, help)| place.refuse(message, help))?);
    }
    let fits = words.iter().map(|word| word.len() + 1).sum::<usize>() <= MAX_CMDLINE;
    let help = format!("the arguments may take {MAX_CMDLINE} bytes together");
    require(fits, &place.key("cmdline"), "the kernel's command line is too long", &help)?;
    kernel.cmdline = words;
    Ok(())
}

/// Splits as the kernel does: at spaces, except between double quotes.
pub(super) fn cmdline_words(text: &str) -> Result<Vec<String>, (String, &'static str)> {
    // The kernel also splits at the byte 0xA0, which many UTF-8 characters hold.
    if let Some(odd) = text.chars().find(|c| !c.is_ascii_graphic() && *c != ' ') {
        return Err((format!("{odd:?} cannot be on the kernel's command line"), "use printable ASCII"));
    }
    if text.matches('"').count() % 2 == 1 {
        return Err(("a quote is never closed".into(), "it would swallow the arguments after it; close it"));
    }
    // Init reads the line without minding quotes, so nothing may hide inside them either.
    for piece in text.replace('"', "").split(' ') {
        let key = piece.split('=').next().unwrap_or(piece).to_ascii_lowercase();
        if key == "--" || key.starts_with("ashlar.") || key == "rdinit" {
            let message = format!("{piece:?} cannot be added to the kernel's command line");
            return Err((message, "Ashlar chooses init and what it is told; remove the argument"));
        }
    }
    let mut quoted = false;
    let ends_word = |c| {
        quoted ^= c == '"';
        c == ' ' && !quoted
    };
    Ok(text.split(ends_word).filter(|word| !word.is_empty()).map(String::from).collect())
}

pub fn contents(layer: &mut Layer, source: &Source) -> Checked {
    let (place, help) = (source.at("packages").key(MAX_PACKAGES), format!("the limit is {MAX_PACKAGES}"));
    require(layer.packages.len() <= MAX_PACKAGES, &place, "there are too many packages", &help)?;
    for (index, entry) in layer.packages.iter_mut().enumerate() {
        package(entry, &source.at("packages").key(index))?;
    }
    for (index, entry) in layer.files.iter_mut().enumerate() {
        files(entry, &source.at("files").key(index))?;
    }
    for (index, entry) in layer.links.iter_mut().enumerate() {
        links(entry, &source.at("links").key(index))?;
    }
    Ok(())
}

fn whole(package: &mut Package, place: &Place) -> Checked {
    let Package { deb, whole, without, take, to, mode, uid, gid, capabilities, .. } = package;
    let (message, help) = ("only a whole package has dependencies to leave out", "add whole = true");
    require(*whole || without.is_empty(), &place.key("without"), message, help)?;
    for (index, name) in without.iter_mut().enumerate() {
        deb_name(name, &place.key("without").key(index))?;
    }
    if !*whole {
        return Ok(());
    }
    let help = "name one with deb, or list the files that you want in take";
    require(deb.is_some(), &place.key("whole"), "only a Debian package can be taken whole", help)?;
    for (key, is_set) in [
        ("take", !take.is_empty()),
        ("to", to.is_some()),
        ("mode", mode.is_some()),
        ("uid", uid.is_some()),
        ("gid", gid.is_some()),
        ("capabilities", !capabilities.is_empty()),
    ] {
        let help = "to add or change some of its files, take them in a second entry for the package";
        require(!is_set, &place.key(key), &format!("{key} does not go with whole"), help)?;
    }
    Ok(())
}

fn package(package: &mut Package, place: &Place) -> Checked {
    whole(package, place)?;
    let Package { deb, conda, url, sha256, take, to, .. } = package;
    let sources = [&deb, &conda, &url].iter().filter(|source| source.is_some()).count();
    require(sources == 1, place, "a package has exactly one source", "give one of deb, conda and url")?;
    deb.iter_mut().try_for_each(|name| deb_name(name, &place.key("deb")))?;
    if let Some(spec) = conda {
        fold(spec);
        let good = spec.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && spec.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.=<>!~*,|+ ".contains(&b));
        let help = "write a name and perhaps a version, such as \"jq\" or \"jq=1.8\"";
        require(good, &place.key("conda"), &format!("{spec:?} does not name a conda-forge package"), help)?;
    }
    if let Some(url) = url {
        trim(url);
        let good = url
            .parse::<ureq::http::Uri>()
            .is_ok_and(|uri| uri.host().is_some() && matches!(uri.scheme_str(), Some("http" | "https")));
        let help = "begin with https:// and write a space as %20; for a local file use [[files]]";
        require(good, &place.key("url"), "this is not a URL that can be downloaded", help)?;
        let help = "add sha256, as `sha256sum FILE` prints it";
        require(sha256.is_some(), &place.key("url"), "a download needs its hash", help)?;
    }
    if let Some(hash) = sha256 {
        *hash = hash.trim().to_ascii_lowercase().trim_start_matches("sha256:").into();
        let place = place.key("sha256");
        require(url.is_some(), &place, "sha256 goes only with url", "remove it; ashlar.lock holds the hash")?;
        let good = hash.len() == 64 && hash.bytes().all(|b| b.is_ascii_hexdigit());
        require(good, &place, "this is not a SHA-256 hash", "write 64 hexadecimal digits")?;
    }
    if take.is_empty() {
        let help = "add take, with the files that you want";
        require(url.is_some() || to.is_none(), &place.key("to"), "nothing is taken from this package", help)?;
    }
    take.iter_mut().for_each(trim);
    for (path, place) in placed(take, place.key("take")) {
        require(!path.is_empty(), &place, "this path is empty", "name a file, a folder or a pattern")?;
    }
    to.iter_mut().try_for_each(|to| image_path(to, &place.key("to")))?;
    attributes(&mut package.mode, [package.uid, package.gid], &package.capabilities, place)
}

fn files(files: &mut Files, place: &Place) -> Checked {
    let one = files.from.is_some() != files.text.is_some();
    require(one, place, "a file has exactly one source", "give one of from and text")?;
    image_path(&mut files.to, &place.key("to"))?;
    let nameless = files.text.is_some() && files.to.ends_with('/');
    require(!nameless, &place.key("to"), "this file has no name", "end the path with one")?;
    attributes(&mut files.mode, [files.uid, files.gid], &files.capabilities, place)
}

fn links(links: &mut Links, place: &Place) -> Checked {
    image_path(&mut links.folder, &place.key("folder"))?;
    placed(&links.names, place.key("names")).try_for_each(|(name, place)| {
        let good = !matches!(name.as_str(), "" | "." | "..") && !name.contains('/');
        require(good, &place, &format!("{name:?} cannot name a link"), "give a name with no '/' in it")
    })
}

fn image_path(path: &mut String, place: &Place) -> Checked {
    trim(path);
    let good = path.starts_with('/') && !path.split('/').any(|name| name == "..");
    let help = "begin with '/' and leave out \"..\", as in \"/srv/www\"";
    require(good, place, &format!("{path:?} is not a path in the image"), help)
}

fn attributes(
    mode: &mut Option<Mode>,
    ids: [Option<u32>; 2],
    capabilities: &[String],
    at: &Place,
) -> Checked {
    if let Some(mode) = mode.as_mut().filter(|mode| mode.was_number) {
        let place = at.key("mode");
        let help = "write it in octal and in quotes, such as \"0644\"";
        mode.bits = number_as_mode(mode.bits, place.literal())
            .ok_or_else(|| place.refuse("it is not clear which mode this number means", help))?;
    }
    for (id, key) in ids.into_iter().zip(["uid", "gid"]) {
        require(id != Some(u32::MAX), &at.key(key), "the kernel reserves this number", "choose a lower one")?;
    }
    capability_mask(capabilities).map(drop).map_err(|name| {
        let near = nearest(name.to_lowercase().trim_start_matches("cap_"), CAPABILITIES);
        let help = near.map_or("see capabilities(7) for their names".into(), |near| choices(near, &[near]));
        at.key("capabilities").refuse(format!("{name:?} is not a capability"), help)
    })
}

/// `755` is read as chmod would read it, unless that gives a mode that nobody means: 420 is 0644 in decimal.
fn number_as_mode(value: u16, literal: &str) -> Option<u16> {
    if literal.starts_with("0o") {
        return (value <= 0o7777).then_some(value);
    }
    let bits = u16::from_str_radix(literal, 8).ok().filter(|bits| *bits <= 0o7777)?;
    let owner = bits >> 6 & 7;
    (owner & 4 != 0 && (bits >> 3 | bits) & 7 & !owner == 0).then_some(bits)
}

fn container(spec: &ServiceSpec, dir: &Path, place: &Place) -> Checked {
    require(spec.container.is_none(), &place.key("container"), "unknown field `container`", "use image")?;
    let Some(text) = spec.image.as_deref().map(str::trim) else { return Ok(()) };
    let place = place.key("image");
    let source = text.parse().map_err(|help| place.refuse("this names no container image", help))?;
    let is_ambiguous = matches!(source, containers::Source::Registry(_)) && dir.join(text).exists();
    let help =
        format!("write \"./{text}\" for the one in the project, or add a tag for the one on a registry");
    require(!is_ambiguous, &place, "this could be a path or a reference", &help)
}

pub fn roles(layers: &[(Layer, Source)], dir: &Path) -> Checked {
    let mut roles = BTreeMap::new();
    let mut services: BTreeMap<&str, (&ServiceSpec, Place)> = BTreeMap::new();
    for (layer, source) in layers {
        for (name, role) in &layer.roles {
            let place = source.at("roles").key(name);
            require(is_name(name), &place, &format!("{name:?} cannot name a role"), NAME_RULE)?;
            if let Some(first) = roles.insert(name, place.clone()) {
                return Err(
                    place.refuse(format!("{first} has a role {name:?} already"), "choose another name")
                );
            }
            let place = place.key("services");
            service::check(&role.services).map_err(|error| {
                let place = place.key(&error.service).key(error.key);
                let others =
                    || role.services.keys().map(String::as_str).filter(|name| *name != error.service);
                let after = role.services.get(&error.service).into_iter().flat_map(|spec| &spec.after);
                let mut missing =
                    after.filter(|name| error.key == "after" && !role.services.contains_key(*name));
                match missing.next().and_then(|name| nearest(name, others())) {
                    Some(near) => place.refuse(&error, choices(near, &[near])),
                    None => place.error(&error),
                }
            })?;
            for (name, spec) in &role.services {
                container(spec, dir, &place.key(name))?;
                let is_built_in = roles.keys().any(|role| match role.as_str() {
                    CONSENSUS_MEMBER => ["etcd", "curator"].contains(&&**name),
                    kubernetes::WORKER => kubernetes::SERVICES.contains(&&**name),
                    _ => false,
                });
                let message = format!("a built-in role has a service {name:?}");
                require(!is_built_in, &place.key(name), &message, "choose another name")?;
                let (first, first_place) = services.entry(name).or_insert((spec, place.key(name)));
                if *first != spec {
                    let message = format!("the service {name:?} is defined differently at {first_place}");
                    let help = "a name means one service on a node: make the two the same, or rename one";
                    return Err(place.key(name).refuse(message, help));
                }
            }
        }
    }
    Ok(())
}

/// Checks a node config, which lies at `place`, for an image that has these roles.
pub fn node_config(config: &NodeConfig, roles: &[&str], place: &Place) -> Checked {
    for (role, place) in placed(&config.roles, place.key("roles")) {
        let message = format!("the image has no role {role:?}");
        require(roles.contains(&role.as_str()), &place, &message, &choices(role, roles))?;
    }
    config.check(roles).map_err(|error| {
        let keys = error.key.split(['.', '[', ']']).filter(|key| !key.is_empty());
        keys.fold(place.clone(), |place, key| place.key(key.trim_matches('"'))).error(&error)
    })
}

pub fn default_node(config: &NodeConfig, roles: &[&str], place: &Place) -> Checked {
    let (message, help) = ("[node] is for every machine", "put a config for one machine in a node.toml");
    require(config.machine.is_none(), &place.key("machine"), message, help)?;
    node_config(config, roles, place)
}
