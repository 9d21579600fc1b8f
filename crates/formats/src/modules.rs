//! The index of kernel modules: which files to load for a name or a device, and in what order.
//!
//! It reads kmod's text files, which the builder writes under `/usr/lib/modules/RELEASE/`. Init asks it
//! about every device at boot, so a miss must be cheap.

use std::collections::HashMap;

/// Holds a folder named after the kernel's release, in the root and in every initramfs.
pub const MODULES_DIR: &str = "/usr/lib/modules";
pub const DEP_FILE: &str = "modules.dep";
pub const ALIAS_FILE: &str = "modules.alias";
pub const SOFTDEP_FILE: &str = "modules.softdep";
pub const BUILTIN_FILE: &str = "modules.builtin";
/// Lines such as "tun net/tun c10:200": files in /dev whose opening loads a module.
pub const DEVNAME_FILE: &str = "modules.devname";
/// Ashlar's own, in the root: the names of the modules in an installed disk's initramfs, one a line.
pub const BOOT_FILE: &str = "modules.boot";

#[derive(Debug, Default)]
pub struct Index {
    modules: Vec<Module>,
    by_name: HashMap<String, usize>,
    /// Patterns and their modules, sorted by [`Alias::literal`].
    aliases: Vec<Alias>,
    /// The lengths that those literal parts have, so that a look-up tries each prefix only once.
    literal_lengths: Vec<usize>,
}

#[derive(Debug, Default)]
struct Module {
    path: Box<str>,
    /// Paths, with spaces between them.
    needs: Box<str>,
    /// The words of its soft dependencies: `pre: a b post: c`.
    soft: String,
}

#[derive(Debug)]
struct Alias {
    pattern: Box<str>,
    literal_length: usize,
    module: usize,
}

impl Alias {
    /// What comes before the first wildcard.
    fn literal(&self) -> &[u8] {
        &self.pattern.as_bytes()[..self.literal_length]
    }
}

/// The name of the module at `path`: "dm_verity" for "kernel/drivers/md/dm-verity.ko.xz".
pub fn name_of(path: &str) -> String {
    let file = path.rsplit('/').next().unwrap_or(path);
    file.split('.').next().unwrap_or(file).replace('-', "_")
}

/// Makes '-' and '_' the same, except in a pattern's ranges.
pub fn normalise(text: &str) -> String {
    if !text.contains('[') {
        return text.replace('-', "_");
    }
    let mut in_range = false;
    let plain = |c| {
        in_range = c == '[' || (in_range && c != ']');
        if c == '-' && !in_range { '_' } else { c }
    };
    text.chars().map(plain).collect()
}

impl Index {
    /// Lines that make no sense are skipped, as are aliases of modules that `dep` does not list.
    pub fn parse(dep: &str, alias: &str, softdep: &str) -> Self {
        let mut index = Self::default();
        for (path, needs) in dep.lines().filter_map(|line| line.split_once(':')) {
            index.by_name.insert(name_of(path), index.modules.len());
            index.modules.push(Module { path: path.into(), needs: needs.into(), soft: String::new() });
        }
        // A module's aliases come together, so most lines need no look-up.
        let mut last = ("", None);
        for (pattern, name) in alias.lines().filter_map(|line| line.strip_prefix("alias ")?.rsplit_once(' '))
        {
            if name != last.0 {
                last = (name, index.by_name.get(&normalise(name)).copied());
            }
            let Some(module) = last.1 else { continue };
            let pattern = normalise(pattern);
            let literal_length = pattern.bytes().position(|b| b"*?[".contains(&b)).unwrap_or(pattern.len());
            index.aliases.push(Alias { pattern: pattern.into(), literal_length, module });
            if !index.literal_lengths.contains(&literal_length) {
                index.literal_lengths.push(literal_length);
            }
        }
        index.aliases.sort_by(|a, b| a.literal().cmp(b.literal()));
        for (name, words) in softdep.lines().filter_map(|line| line.strip_prefix("softdep ")?.split_once(' '))
        {
            if let Some(&module) = index.by_name.get(&normalise(name)) {
                let soft = &mut index.modules[module].soft;
                soft.push(' ');
                soft.push_str(words);
            }
        }
        index
    }

    /// The files to load, in order, for a module's name or a device's modalias. Empty if nothing matches.
    ///
    /// Soft dependencies are included, and some of those fail to load on hardware that cannot use them. So
    /// carry on after a failure.
    pub fn resolve(&self, name_or_modalias: &str) -> Vec<&str> {
        let (mut seen, mut order) = (Vec::new(), Vec::new());
        for module in self.matching(name_or_modalias) {
            self.visit(module, &mut seen, &mut order);
        }
        order
    }

    /// As with modprobe, a module's own name hides any alias that is spelled the same.
    fn matching(&self, query: &str) -> Vec<usize> {
        let query = normalise(query.trim());
        if let Some(&module) = self.by_name.get(&query) {
            return vec![module];
        }
        let query = query.as_bytes();
        let mut found = Vec::new();
        for &length in self.literal_lengths.iter().filter(|length| **length <= query.len()) {
            let (prefix, rest) = query.split_at(length);
            let first = self.aliases.partition_point(|alias| alias.literal() < prefix);
            let candidates = self.aliases[first..].iter().take_while(|alias| alias.literal() == prefix);
            let hits = candidates.filter(|alias| matches(&alias.pattern.as_bytes()[length..], rest));
            found.extend(hits.map(|alias| alias.module));
        }
        found.sort_unstable();
        found
    }

    fn visit<'a>(&'a self, at: usize, seen: &mut Vec<usize>, order: &mut Vec<&'a str>) {
        if seen.contains(&at) {
            return;
        }
        seen.push(at);
        let module = &self.modules[at];
        let (mut before, mut after, mut is_post) = (Vec::new(), Vec::new(), false);
        for word in module.soft.split_ascii_whitespace() {
            match word {
                "pre:" | "post:" => is_post = word == "post:",
                _ if is_post => after.extend(self.matching(word)),
                _ => before.extend(self.matching(word)),
            }
        }
        let needs = module.needs.split_ascii_whitespace().rev();
        for first in needs.filter_map(|path| self.by_name.get(&name_of(path)).copied()).chain(before) {
            self.visit(first, seen, order);
        }
        order.push(&module.path);
        for next in after {
            self.visit(next, seen, order);
        }
    }
}

/// Shell-style matching with `*`, `?` and `[a-z]`, in time bounded by the product of the lengths.
fn matches(pattern: &[u8], text: &[u8]) -> bool {
    let (mut p, mut t, mut after_star) = (0, 0, None);
    while t < text.len() {
        if pattern.get(p) == Some(&b'*') {
            p += 1;
            after_star = Some((p, t));
        } else if let Some(used) = match_one(&pattern[p..], text[t]) {
            (p, t) = (p + used, t + 1);
        } else if let Some((resume, from)) = after_star {
            (p, t) = (resume, from + 1);
            after_star = Some((p, t));
        } else {
            return false;
        }
    }
    pattern[p..].iter().all(|b| *b == b'*')
}

/// How much of `pattern` is used up, if its first item matches `byte`.
fn match_one(pattern: &[u8], byte: u8) -> Option<usize> {
    match *pattern.first()? {
        b'?' => Some(1),
        b'[' => {
            let end = pattern.iter().position(|b| *b == b']')?;
            let negated = matches!(pattern[1], b'!' | b'^');
            let set = &pattern[1 + usize::from(negated)..end];
            let in_range = set.windows(3).any(|r| r[1] == b'-' && (r[0]..=r[2]).contains(&byte));
            ((in_range || set.contains(&byte)) != negated).then_some(end + 1)
        }
        literal => (literal == byte).then_some(1),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn index() -> Index {
        Index::parse(
            "k/ext4.ko: k/jbd2.ko k/crc16.ko.xz\nk/jbd2.ko: k/crc16.ko.xz\nk/crc16.ko.xz:\n\
             k/crc32c-intel.ko:\nk/crc32c_generic.ko:\nk/uas.ko:\nk/usb-storage.ko:\nk/ahci.ko:\n",
            "# comment\nalias fs-ext4 ext4\nalias crc32c crc32c_intel\nalias crc32c crc32c_generic\n\
             alias usb:v13FDp3940d0[0-2]*dc* usb_storage\nalias pci:v*d*sv*sd*bc01sc06i01* ahci\n\
             alias gone-* absent\n",
            "softdep ext4 pre: crc32c\nsoftdep usb-storage post: uas\nsoftdep uas pre: usb_storage\n",
        )
    }

    #[test]
    fn dependencies_and_soft_dependencies_come_first() {
        let order = ["k/crc16.ko.xz", "k/jbd2.ko", "k/crc32c-intel.ko", "k/crc32c_generic.ko", "k/ext4.ko"];
        assert_eq!(index().resolve("ext4"), order);
        assert_eq!(index().resolve("fs-ext4"), order);
    }

    #[test]
    fn devices_match_by_pattern() {
        let index = index();
        assert_eq!(index.resolve("pci:v00008086d00002922sv00001AF4sd00001100bc01sc06i01\n"), ["k/ahci.ko"]);
        assert_eq!(index.resolve("usb:v13FDp3940d0107dc00"), ["k/usb-storage.ko", "k/uas.ko"]);
        for miss in ["usb:v13FDp3940d0307dc00", "pci:v1d2sv3sd4bc01sc06i02", "gone-1", ""] {
            assert_eq!(index.resolve(miss), [""; 0], "{miss}");
        }
    }

    #[test]
    fn a_hyphen_is_an_underscore() {
        assert_eq!(index().resolve("crc32c_intel"), ["k/crc32c-intel.ko"]);
        assert_eq!(index().resolve("crc32c-generic"), ["k/crc32c_generic.ko"]);
    }

    fn matches_by_definition(pattern: &[u8], text: &[u8]) -> bool {
        match pattern.split_first() {
            None => text.is_empty(),
            Some((b'*', rest)) => (0..=text.len()).any(|skip| matches_by_definition(rest, &text[skip..])),
            Some((first, rest)) => text.split_first().is_some_and(|(byte, text)| {
                (*first == b'?' || first == byte) && matches_by_definition(rest, text)
            }),
        }
    }

    proptest! {
        #[test]
        fn patterns_match_as_defined(pattern in "[ab*?]{1,7}", text in "[ab]{0,8}") {
            let index = Index::parse("m.ko:", &format!("alias {pattern} m"), "");
            let expected = matches_by_definition(pattern.as_bytes(), text.as_bytes());
            prop_assert_eq!(!index.resolve(&text).is_empty(), expected);
        }

        #[test]
        fn no_index_panics(dep in "[ab: \n.]{0,30}", pattern in "[aé*\\[\\]!-]{0,8}", query in "[aé-]{0,4}") {
            Index::parse(&dep, &format!("alias {pattern} a"), "softdep a pre: b post: a").resolve(&query);
        }
    }
}
