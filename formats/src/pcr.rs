//! PCR values, and the signed policy for them.
