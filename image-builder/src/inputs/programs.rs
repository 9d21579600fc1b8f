//! Makes sure that what is in the root can start: adds the libraries that programs need, and checks services.

use std::collections::BTreeSet;

use anyhow::{Result, bail};

use super::elf::{self, Needs, Program};
use super::root::{MOUNT_POINTS, Origin, Root};
use super::suppliers::Suppliers;
use super::take;
use crate::manifest::{Place, Plan, choices, nearest};
use crate::tree::{self, Entry, Kind};

/// Where Debian's loader looks when there is no ld.so.cache, in its order.
const SYSTEM_FOLDERS: [&str; 2] = ["/usr/lib/x86_64-linux-gnu", "/usr/lib"];

fn program(entry: &Entry) -> Result<Program> {
    match &entry.kind {
        Kind::File(content) => elf::read(content),
        _ => Ok(Program::Other),
    }
}

/// Searches as the loader will, first in the root and then in every locked package.
pub fn add_libraries<'a>(root: &mut Root<'a>, plan: &Plan, suppliers: &'a Suppliers) -> Result<()> {
    let roles = plan.layers.iter().flat_map(|(layer, _)| layer.roles.values());
    let variables =
        roles.flat_map(|role| role.services.values()).filter_map(|it| it.env.get("LD_LIBRARY_PATH"));
    let last_folders: Vec<&str> =
        SYSTEM_FOLDERS.into_iter().chain(variables.flat_map(|it| it.split(':'))).collect();

    // An ELF file that is neither executable nor named like a library is only data.
    let is_code = |path: &str, entry: &Entry| entry.mode & 0o111 != 0 || tree::split(path).1.contains(".so");
    let code =
        root.tree.iter().filter(|(path, entry)| matches!(entry.kind, Kind::File(_)) && is_code(path, entry));
    let mut ahead: Vec<String> = code.map(|(path, _)| path.into()).collect();
    let mut seen: BTreeSet<String> = ahead.iter().cloned().collect();
    let mut unmet = Vec::new();
    while let Some(path) = ahead.pop() {
        let Some(Program::Native(needs)) = root.tree.get(&path).map(program).transpose()? else { continue };
        let Needs { interpreter, libraries, search } = needs;
        let here = tree::split(&path).0;
        let own_folders =
            search.iter().map(|folder| folder.replace("${ORIGIN}", here).replace("$ORIGIN", here));
        let folders: Vec<String> = own_folders.chain(last_folders.iter().map(|it| (*it).into())).collect();
        let origin = root.origin(&path);
        for name in interpreter.iter().chain(&libraries) {
            let candidates =
                folders.iter().filter(|it| it.starts_with('/')).map(|folder| tree::join(folder, name));
            let candidates: Vec<_> =
                if name.contains('/') { vec![name.clone()] } else { candidates.collect() };
            match provide(root, &candidates, &origin, suppliers)? {
                Some(library) if seen.insert(library.clone()) => ahead.push(library),
                Some(_) => {}
                None => unmet.push((path.clone(), name.clone(), interpreter.is_none())),
            }
        }
    }

    // A plug-in may count on a library that its program has loaded from a folder of its own.
    let names: BTreeSet<&str> = root.tree.iter().map(|(path, _)| tree::split(path).1).collect();
    unmet.retain(|(_, name, is_library)| !(*is_library && names.contains(name.as_str())));
    let Some((path, name, _)) = unmet.iter().min() else { return Ok(()) };
    let all: BTreeSet<&str> =
        unmet.iter().filter(|other| other.0 == *path).map(|other| other.1.as_str()).collect();
    let all = all.into_iter().collect::<Vec<_>>().join(" and ");
    let help = match root.tree.iter().find(|(other, _)| tree::split(other).1 == name) {
        Some((other, _)) => format!("{other} is not where the loader looks; put it in /usr/lib"),
        None => "add a [[packages]] entry for the package that has it".into(),
    };
    Err(root.origin(path).refuse(format!("{path} needs {all}, which nothing in the image provides"), help))
}

/// The real path of the first of `candidates` that the root has or can be given.
fn provide<'a>(
    root: &mut Root<'a>,
    candidates: &[String],
    origin: &Origin<'a>,
    suppliers: &'a Suppliers,
) -> Result<Option<String>> {
    for path in candidates.iter().filter_map(|path| root.tree.resolve(path)).collect::<Vec<_>>() {
        let supplier = suppliers.iter().find(|supplier| supplier.listing().items.contains_key(&path));
        if let Some(supplier) = supplier.filter(|_| root.tree.get(&path).is_none()) {
            take::library(root, supplier, &path, origin, suppliers)?;
        }
        if let Some((real, Entry { kind: Kind::File(_), .. })) = root.find(&path) {
            return Ok(Some(real));
        }
    }
    Ok(None)
}

pub fn check_services(root: &Root<'_>, plan: &Plan) -> Result<()> {
    for (layer, source) in &plan.layers {
        for (role_name, role) in &layer.roles {
            for (name, service) in &role.services {
                let place = source.at("roles").key(role_name).key("services").key(name);
                let mut commands = vec![(&service.command, place.key("command"))];
                let health = service.health.as_ref().and_then(|health| health.exec.as_ref());
                commands.extend(health.map(|command| (command, place.key("health").key("exec"))));
                for (command, place) in commands {
                    let runnable =
                        |path: &String| check_program(root, path, service.privileged, &place.key(0));
                    command.first().map(runnable).transpose()?;
                }
            }
        }
    }
    Ok(())
}

fn check_program(root: &Root<'_>, path: &str, privileged: bool, place: &Place) -> Result<()> {
    // What a node mounts cannot be known here.
    if root.tree.resolve(path).is_some_and(|real| MOUNT_POINTS.iter().any(|it| tree::is_within(&real, it))) {
        return Ok(());
    }
    let Some((_, entry @ Entry { kind: Kind::File(_), .. })) = root.find(path) else {
        let programs =
            || root.tree.iter().filter(|(_, entry)| entry.kind != Kind::Dir && entry.mode & 0o111 != 0);
        let name = nearest(tree::split(path).1, programs().map(|(path, _)| tree::split(path).1));
        let near = programs().find(|(other, _)| Some(tree::split(other).1) == name && *other != path);
        let help =
            near.map_or("add it with [[packages]] or [[files]]".into(), |(near, _)| choices(near, &[near]));
        bail!(place.refuse(format!("the image has no program {path}"), help));
    };
    if entry.mode & (if privileged { 0o111 } else { 0o001 }) == 0 {
        let message = format!("the service may not run {path}, whose mode is {:04o}", entry.mode);
        bail!(place.refuse(message, "give the file mode = \"0755\""));
    }
    let (message, help) = match program(entry)? {
        Program::Native(_) => return Ok(()),
        Program::Script(interpreter) if root.find(&interpreter).is_some_and(|it| it.1.kind != Kind::Dir) => {
            return Ok(());
        }
        Program::Script(interpreter) if interpreter.ends_with('\r') => {
            (format!("the script {path} has Windows line endings"), "save it with LF line endings")
        }
        Program::Script(interpreter) => (
            format!("the script {path} needs {interpreter}, which is not in the image"),
            "take it from a package; include = [\"jobs\"] gives a small /bin/sh",
        ),
        Program::Foreign => (format!("{path} is not a program for x86-64"), "build it for x86_64 Linux"),
        Program::Other => {
            (format!("{path} is not a Linux program"), "a script must begin with #! and its interpreter")
        }
    };
    bail!(place.refuse(message, help))
}
