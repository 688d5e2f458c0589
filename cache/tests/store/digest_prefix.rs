//! Parsing and matching shortened digests.

use larder_cache::{Digest, DigestPrefix};

#[test]
fn a_prefix_is_12_to_64_hex_digits_in_any_case() {
    let digest = Digest::of("a");
    let hex = digest.hex();
    for length in 12..=64 {
        let prefix: DigestPrefix =
            format!(" SHA256:{} ", hex[..length].to_uppercase()).parse().unwrap();
        assert_eq!(prefix.to_string(), format!("sha256:{}", &hex[..length]));
        assert!(prefix.matches(&digest) && !prefix.matches(&Digest::of("b")));
        assert_eq!(prefix.shortest().hex(), &hex[..12]);
        assert_eq!(prefix == digest.into(), length == 64);
        let json = serde_json::to_string(&prefix).unwrap();
        assert_eq!(serde_json::from_str::<DigestPrefix>(&json).unwrap(), prefix);
    }
    let (too_long, other_hash) = (format!("{hex}0"), format!("sha512:{hex}"));
    for text in ["", "sha256:", &hex[..11], &too_long, &other_hash, "0123456789ag", "éééééé"]
    {
        assert!(text.parse::<DigestPrefix>().is_err(), "{text}");
    }
}
