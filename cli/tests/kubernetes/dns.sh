# shellcheck shell=bash
service() { echo "{apiVersion: v1, kind: Service, metadata: {name: $1}, spec: {$2}}" | kubectl create --filename=-; }
slice() {
    kubectl create --filename=- <<YAML
{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, metadata: {name: $1, labels: {kubernetes.io/service-name: $1}},
  addressType: IPv4, ports: $ports, endpoints: [$2]}
YAML
}
ports='[{name: http, port: 80, protocol: TCP}, {name: stats, port: 81, protocol: UDP}]'
service web "clusterIP: 10.96.0.9, ports: $ports"
service plain 'clusterIP: 10.96.0.8, ports: [{port: 82}]'
service db "clusterIP: None, ports: $ports"
service empty "clusterIP: None, ports: $ports"
service alias 'type: ExternalName, externalName: web.default.svc.cluster.local'
slice web '{addresses: [10.244.2.2]}'
slice db '{addresses: [10.244.1.2], hostname: db-0}, {addresses: [10.244.1.3]}, {addresses: [10.244.1.4], conditions: {ready: false}}'

address=169.254.20.10
ip address add $address/32 dev lo
mkdir dns
cp "$SERVICES"/kube-proxy/*.pem dns
echo null >dns/neighbours.json
echo '["127.0.0.1:6443"]' >dns/servers.json
ours dns balancer &
ours dns dns cluster.local 10.244.0.0/16 &
printf '.:1053 {\nbind %s\nkubernetes cluster.local in-addr.arpa {\nkubeconfig %s\npods insecure\n}\n}\n' $address "$KUBECONFIG" >Corefile
coredns >coredns.log 2>&1 &

# The status, whether it is authoritative and has EDNS, and the records of each section, in any order.
ask() {
    dig -p "$1" @$address +nocookie +noall +comments +answer +authority +additional "${@:2}" |
        awk '/status:/ { print $6 } /;; flags:/ { print / aa/ } /SECTION/ { section = $2; print section }
             /^[^;]/ { if ($4 == "SOA") $7 = ""; if ($4 == "TXT") $2 = ""; $1 = $1; print section, tolower($0) }' | sort
}
for port in 53 1053; do soon says 10.244.1.2 ask $port db.default.svc.cluster.local; done
own=default.svc.cluster.local
differences=0
for name in {web,WEB,plain,db,empty,gone,db-0.db,10-244-1-3.db,10-244-1-4.db,10-244-2-2.web}.$own \
    {_http._tcp.web,_stats._udp.db,_http._udp.web}.$own:SRV alias.$own:A,CNAME 10-1-2-3.default.pod.cluster.local:A,AAAA \
    {default.svc,svc,pod,gone.svc,gone}.cluster.local:A cluster.local:A,SOA dns-version.cluster.local:TXT \
    {9.0.96.10,2.1.244.10,3.1.244.10,2.2.244.10}.in-addr.arpa:PTR; do
    [[ $name == *:* ]] || name=$name:A,AAAA,SRV
    for kind in $(tr , ' ' <<<"${name#*:}"); do
        for options in +edns '+noedns +tcp'; do
            read -ra question <<<"${name%:*} $kind $options"
            diff --label="CoreDNS: ${question[*]}" --label=ours -U9 <(ask 1053 "${question[@]}") <(ask 53 "${question[@]}") ||
                { differences=$((differences + 1)) && break; }
        done
    done
done
# CoreDNS has these only when it runs behind a Service.
says "$address" ask 53 kube-dns.kube-system.svc.cluster.local
says "$address" ask 53 cluster.local NS
[ $differences = 0 ]
