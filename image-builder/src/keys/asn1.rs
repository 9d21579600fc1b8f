//! Builds DER values from their parts, for the structures that no crate has types for.

use der::asn1::{AnyRef, ObjectIdentifier};
use der::{Decode, Encode, Reader, SliceReader, Tag, TagNumber};

pub const NULL: &[u8] = &[5, 0];
pub const ONE: &[u8] = &[2, 1, 1];

pub fn value(tag: Tag, parts: &[&[u8]]) -> Vec<u8> {
    AnyRef::new(tag, &parts.concat())
        .and_then(|any| any.to_der())
        .expect("our values are far under DER's limit")
}

pub fn sequence(parts: &[&[u8]]) -> Vec<u8> {
    value(Tag::Sequence, parts)
}

pub fn set(parts: &[&[u8]]) -> Vec<u8> {
    value(Tag::Set, parts)
}

pub fn octets(bytes: &[u8]) -> Vec<u8> {
    value(Tag::OctetString, &[bytes])
}

/// `[number]`, constructed.
pub fn context(number: u32, parts: &[&[u8]]) -> Vec<u8> {
    value(Tag::ContextSpecific { constructed: true, number: TagNumber(number) }, parts)
}

pub fn oid(dotted: &str) -> Vec<u8> {
    value(Tag::ObjectIdentifier, &[ObjectIdentifier::new_unwrap(dotted).as_bytes()])
}

/// An `AlgorithmIdentifier` with no parameters.
pub fn algorithm(dotted: &str) -> Vec<u8> {
    sequence(&[&oid(dotted), NULL])
}

/// The first value in `der` without its tag and length.
pub fn body(der: &[u8]) -> Option<&[u8]> {
    Some(AnyRef::decode(&mut SliceReader::new(der).ok()?).ok()?.value())
}

/// The values inside the first value in `der`, each with its tag and length.
pub fn children(der: &[u8]) -> Option<Vec<&[u8]>> {
    let mut reader = SliceReader::new(body(der)?).ok()?;
    std::iter::from_fn(|| (!reader.is_finished()).then(|| reader.tlv_bytes().ok())).collect()
}
