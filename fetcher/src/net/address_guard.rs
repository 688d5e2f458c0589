//! Decides which IP addresses a pull may connect to.

use std::{
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
};

use reqwest::dns::{Addrs, Name, Resolve, Resolving};

use super::dns;
use crate::{
    error::{Code, Error},
    request::Options,
};

/// `local_allowed` is false if a remote server named the address, as in a redirect, or if someone
/// who is not trusted did.
pub(super) fn check(address: IpAddr, local_allowed: bool, options: &Options) -> Result<(), Error> {
    let (plain, denied) = (embedded_ipv4(address), &options.deny_networks);
    let reason = if denied.iter().any(|net| net.contains(&address) || net.contains(&plain)) {
        "it is in denyNetworks"
    } else if is_link_local_or_metadata(plain) {
        "it is a link-local or cloud metadata address"
    } else if local_allowed || !is_local(plain, options) {
        return Ok(());
    } else if options.untrusted_urls {
        "it is an internal address, and its host is not listed under `registries`"
    } else {
        "a server elsewhere may not point at this machine's loopback"
    };
    Err(Error::new(Code::ForbiddenSource, format!("refusing to connect to {address}: {reason}")))
}

/// Whether the address is one that outsiders must not aim a pull at: this machine's, and under
/// [`Options::untrusted_urls`] any that is not on the internet.
pub(super) fn is_local(address: IpAddr, options: &Options) -> bool {
    let is_internal = match embedded_ipv4(address) {
        // Besides the private ranges, clusters use those for carriers, benchmarks and future use.
        IpAddr::V4(v4) => {
            v4.is_private()
                || matches!(
                    v4.octets(),
                    [100, 64..=127, ..] | [198, 18 | 19, ..] | [192, 0, 0, _] | [224..=255, ..]
                )
        }
        // Only 2000::/3 is on the internet. Within it, 6to4 leads to any IPv4 address.
        IpAddr::V6(v6) => !matches!(v6.segments()[0], 0x2000..=0x2001 | 0x2003..=0x3fff),
    };
    is_loopback(address) || is_internal && options.untrusted_urls
}

/// Connecting to an unspecified address reaches this machine too.
pub(super) fn is_loopback(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(v4) => v4.is_loopback() || v4.octets()[0] == 0,
        IpAddr::V6(v6) => v6.is_loopback() || v6.is_unspecified(),
    }
}

fn is_link_local_or_metadata(address: IpAddr) -> bool {
    match address {
        // The metadata services of Alibaba, Azure and Oracle are outside the link-local range.
        IpAddr::V4(v4) => {
            v4.is_link_local()
                || matches!(
                    v4.octets(),
                    [100, 100, 100, 200] | [168, 63, 129, 16] | [192, 0, 0, 192]
                )
        }
        // The IPv6 metadata services of Amazon and Google.
        IpAddr::V6(v6) => {
            v6.is_unicast_link_local()
                || matches!(
                    v6.segments(),
                    [0xfd00, 0xec2, ..] | [0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254]
                )
        }
    }
}

/// The IPv4 address inside an IPv4-mapped or NAT64 address, or else the address itself.
fn embedded_ipv4(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(v6) if matches!(v6.segments(), [0x64, 0xff9b, 0, 0, 0, 0, ..]) => {
            Ipv4Addr::from_bits(v6.to_bits() as u32).into()
        }
        _ => address.to_canonical(),
    }
}

/// A resolver that drops forbidden addresses. The client connects to exactly the addresses that
/// were checked, so a name cannot be rebound in between.
pub(super) struct AddressGuard {
    pub(super) options: Arc<Options>,
    pub(super) local_allowed: bool,
}

impl Resolve for AddressGuard {
    fn resolve(&self, name: Name) -> Resolving {
        let (options, local_allowed) = (self.options.clone(), self.local_allowed);
        Box::pin(async move {
            let mut addresses = dns::resolve(name).await?;
            let mut refusal = None;
            addresses.retain(|address| {
                check(address.ip(), local_allowed, &options)
                    .map_err(|error| refusal = Some(error))
                    .is_ok()
            });
            match refusal {
                Some(error) if addresses.is_empty() => Err(error.into()),
                _ => Ok(Box::new(addresses.into_iter()) as Addrs),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_allowed_depending_on_who_named_it() {
        let deny_networks =
            vec!["10.1.0.0/16".parse().unwrap(), "2001:db8:1::/48".parse().unwrap()];
        let options = Options { deny_networks, ..Options::default() };
        let never = "169.254.169.254 ::ffff:169.254.169.254 64:ff9b::a9fe:a9fe fe80::1 100.100.100.200 \
            168.63.129.16 192.0.0.192 fd00:ec2::254 fd20:ce::254 10.1.2.3 ::ffff:10.1.2.3 2001:db8:1::5";
        let only_named = "127.0.0.1 127.9.9.9 0.0.0.0 ::1 :: ::ffff:127.0.0.1";
        let always = "10.2.0.1 192.0.2.7 100.100.100.201 2001:db8:2::5 fd00:1::1";
        for (addresses, expected) in
            [(never, [false, false]), (only_named, [true, false]), (always, [true, true])]
        {
            for address in addresses.split_whitespace() {
                let allowed = [true, false]
                    .map(|loopback| check(address.parse().unwrap(), loopback, &options).is_ok());
                assert_eq!(allowed, expected, "{address}");
            }
        }
    }

    #[test]
    fn an_untrusted_url_reaches_only_the_internet() {
        let options = Options { untrusted_urls: true, ..Options::default() };
        let internal = "127.0.0.1 0.0.0.0 10.96.0.1 172.31.0.1 192.168.1.1 100.64.0.1 198.18.0.1 240.0.0.1 \
            224.0.0.1 ::1 fd00::1 fec0::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1 2002:a00:1::1";
        for (addresses, expected) in [(internal, false), ("192.0.2.7 172.32.0.1 2001:db8::5", true)]
        {
            for address in addresses.split_whitespace() {
                assert_eq!(
                    check(address.parse().unwrap(), false, &options).is_ok(),
                    expected,
                    "{address}"
                );
            }
        }
    }
}
