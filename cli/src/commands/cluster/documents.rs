//! Reads Kubernetes YAML, from a folder or from standard input, into documents that know their file and line.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use ashlar_api::bundle::{Document, MAX_SIZE};
use ashlar_formats::text::decode;
use serde_json::Value;
use serde_saphyr::Spanned;

use crate::commands::node::terminal::note;

const MAX_DEPTH: usize = 16;
const INPUT: &str = "standard input";
/// Besides roles and their bindings, the common kinds that have no namespace. The API ignores one on the rest.
const GLOBAL_KINDS: [&str; 11] = [
    "APIService",
    "CSIDriver",
    "CustomResourceDefinition",
    "IngressClass",
    "MutatingWebhookConfiguration",
    "Namespace",
    "PersistentVolume",
    "PriorityClass",
    "RuntimeClass",
    "StorageClass",
    "ValidatingWebhookConfiguration",
];

/// Gives a namespace to the objects that name none.
pub fn place_in(namespace: &str, documents: &mut [Document]) {
    for Document { object, .. } in documents {
        let is_global = object["kind"]
            .as_str()
            .is_some_and(|kind| kind.starts_with("ClusterRole") || GLOBAL_KINDS.contains(&kind));
        if !is_global && object["metadata"].is_object() && object["metadata"]["namespace"].is_null() {
            object["metadata"]["namespace"] = namespace.into();
        }
    }
}

/// Helm prints the hooks for a test, a rollback or a deletion too, and some of those destroy what the chart made.
fn is_for_another_occasion(object: &Value) -> bool {
    let hooks = object["metadata"]["annotations"]["helm.sh/hook"].as_str();
    hooks.is_some_and(|hooks| !hooks.contains("install") && !hooks.contains("upgrade"))
}

/// Hidden files and folders are passed over, as are files of other kinds.
fn files(folder: &Path, depth: usize, found: &mut Vec<PathBuf>) -> Result<()> {
    ensure!(
        depth <= MAX_DEPTH,
        "{} is more than {MAX_DEPTH} folders deep; is a link in a circle?",
        folder.display()
    );
    for entry in fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))? {
        let (path, name) =
            entry.map(|entry| (entry.path(), entry.file_name().to_string_lossy().to_lowercase()))?;
        if name.starts_with('.') {
        } else if path.is_dir() {
            files(&path, depth + 1, found)?;
        } else if [".yaml", ".yml", ".json"].iter().any(|ending| name.ends_with(ending)) {
            found.push(path);
        }
    }
    Ok(())
}

fn parse(file: &str, text: &str) -> Result<Vec<Document>> {
    // As kubectl reads it: 0644 is octal. An error quotes no lines, which may be a Secret's.
    let options = serde_saphyr::options! { legacy_octal_numbers: true, with_snippet: false };
    let parsed: Vec<Spanned<Value>> =
        serde_saphyr::from_str_multiple_with_options(text, options).map_err(|error| {
            let line = error.location().map_or(1, |location| location.line());
            anyhow!("{file}:{line}: this is not valid YAML: {error}")
        })?;
    let mut documents = Vec::new();
    for Spanned { mut value, referenced, .. } in parsed {
        // Helm says so when it has fetched a chart from a registry.
        if value["Pulled"].is_string() && value["Digest"].is_string() {
            continue;
        }
        ensure!(
            value["kind"] != "Kustomization"
                || !value["apiVersion"].as_str().is_some_and(|it| it.starts_with("kustomize.config")),
            "{file} is for kustomize; run `kubectl kustomize DIR | ashlar cluster apply NAME -`"
        );
        if value.pointer("/metadata/namespace").is_some_and(|namespace| namespace == "") {
            value["metadata"]["namespace"] = Value::Null;
        }
        let objects = match value["items"].as_array() {
            Some(items) if value["kind"].as_str().is_some_and(|kind| kind.ends_with("List")) => items.clone(),
            _ => vec![value],
        };
        let place = format!("{file}:{}", referenced.line());
        for object in objects.into_iter().filter(|object| !object.is_null()) {
            if is_for_another_occasion(&object) {
                note(&format!("{place}: leaving out a Helm hook that is not for an install or an upgrade"));
            } else {
                documents.push(Document { place: place.clone(), object });
            }
        }
    }
    Ok(documents)
}

fn read_input() -> Result<Vec<Document>> {
    let mut bytes = Vec::new();
    std::io::stdin().take(MAX_SIZE as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MAX_SIZE, "a bundle holds at most {} MiB; split it", MAX_SIZE >> 20);
    let documents = parse(INPUT, &decode(&bytes).with_context(|| format!("{INPUT} is not text"))?)?;
    // A program that failed has printed nothing, and that must not delete all that the bundle made.
    ensure!(!documents.is_empty(), "{INPUT} has no objects; to delete a bundle, use --remove");
    Ok(documents)
}

/// `path` is a folder, one file, or "-".
pub fn read(path: &Path) -> Result<Vec<Document>> {
    if path == "-" {
        return read_input();
    }
    let mut paths = Vec::new();
    if path.is_file() {
        paths.push(path.into())
    } else {
        files(path, 0, &mut paths)?
    }
    paths.sort();
    let (mut documents, mut size) = (Vec::new(), 0);
    for file in paths {
        let name = file
            .strip_prefix(path)
            .ok()
            .filter(|name| *name != Path::new(""))
            .unwrap_or(&file)
            .display()
            .to_string();
        let metadata = file.metadata().with_context(|| format!("cannot read {}", file.display()))?;
        size += metadata.len();
        ensure!(metadata.is_file(), "{name} is not a plain file; move it away");
        ensure!(size <= MAX_SIZE as u64, "a bundle's files hold at most {} MiB; split it", MAX_SIZE >> 20);
        let bytes = fs::read(&file).with_context(|| format!("cannot read {}", file.display()))?;
        documents.extend(parse(&name, &decode(&bytes).with_context(|| format!("{name} is not text"))?)?);
    }
    if documents.is_empty() {
        // A wrong path must not delete all that a bundle made.
        bail!(
            "{} has no objects in .yaml, .yml or .json files; to delete a bundle, use --remove",
            path.display()
        );
    }
    Ok(documents)
}

#[cfg(test)]
mod tests {
    use ashlar_api::bundle::{pack, unpack};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const GOOD: &str = "# A comment\napiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\ndata:\n  text: |\n    one\n    two\nmode: 0644\n---\n---\n";

    fn packed(bytes: &[u8]) -> Result<Vec<Document>, String> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("App.YAML"), bytes).unwrap();
        fs::write(folder.path().join("._App.yaml"), b"\0\x05").unwrap();
        fs::write(folder.path().join("README.md"), "a: [").unwrap();
        unpack(&pack(&read(folder.path()).map_err(|error| format!("{error:#}"))?)?)
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let clean = packed(GOOD.as_bytes()).unwrap();
        let [Document { place, object }] = &clean[..] else { panic!("{clean:?}") };
        assert_eq!(
            (&**place, &object["mode"], &object["data"]["text"]),
            ("App.YAML:2", &420.into(), &"one\ntwo\n".into())
        );
        let windows = format!("\u{feff}{}", GOOD.replace('\n', "\r\n"));
        assert_eq!(packed(windows.as_bytes()).unwrap(), clean);
        assert_eq!(
            packed(&windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap(),
            clean
        );
    }

    #[test]
    fn a_bad_document_is_refused_with_its_file_and_line() {
        let bomb: String = (1..30).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1)).collect();
        for (more, said) in [
            ("a: 1\n b: 2", "App.YAML:13: this is not valid YAML"),
            ("a: 1\na: 2", "App.YAML:13: this is not valid YAML"),
            ("- a list", "App.YAML:12: this is not a Kubernetes object"),
            ("apiVersion: v1\nmetadata: {name: b}", "App.YAML:12: give kind"),
            ("apiVersion: v1\nkind: Pod\nmetadata: {name: ../b}", "App.YAML:12: give metadata.name"),
            ("apiVersion: v1\nkind: Pod\nmetadata: {name: b, labels: {a: 1}}", "in quotes"),
            (
                "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a, namespace: default}",
                "is also at App.YAML:2",
            ),
            (&"[".repeat(5000), "not valid YAML"),
            (&format!("a0: &a0 x\n{bomb}"), "not valid YAML"),
        ] {
            let error = packed(format!("{GOOD}{more}").as_bytes()).unwrap_err();
            assert!(error.contains(said), "{said}: {error}");
        }
        assert!(packed(b"# nothing").unwrap_err().contains("has no objects"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_file_is_read_or_refused_by_name(place in 0..GOOD.len(), text in "[ -~\n\t]{0,4}") {
            let damaged = [&GOOD[..place], &text, &GOOD[place + 1..]].concat();
            let read = parse("f", &damaged).map_err(|error| error.to_string()).and_then(|documents| pack(&documents));
            prop_assert!(read.err().is_none_or(|error| error.starts_with("f:")));
        }
    }
}
