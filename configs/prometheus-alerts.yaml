# Prometheus alert rules. They expect the nodes to be scraped as the job "geminga": see docs/monitoring.md.
# Critical means that clients are refused, or that messages are at risk or lost. A warning can wait for the morning.
groups:
  - name: geminga-nodes
    rules:
      - alert: GemingaNodeDown
        expr: up{job="geminga"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
          action: >-
            Ask it for /healthz. If that fails, start the node. If only /readyz fails, it waits for a majority of
            its region's metadata members: start them. If both pass, check the scraper's credentials.
      - alert: GemingaPeerOutOfReach
        expr: min by (cluster, peer) (geminga_node_peer_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Nodes of {{ $labels.cluster }} cannot reach {{ $labels.peer }}."
          action: >-
            Start it, or open its listen.node port to the others. If it is gone for good, remove it with
            DELETE /geminga/v1/nodes/{{ $labels.peer }}.
      - alert: GemingaMetadataLost
        expr: geminga_node_detached == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has lost the metadata store of {{ $labels.cluster }}, and serves no topic."
          action: >-
            Run `geminga status`. Start the metadata members that are down, or mend the network between them.
            The node resumes by itself.
      - alert: GemingaMetadataFilling
        expr: max by (cluster) (geminga_metadata_used_bytes / geminga_metadata_quota_bytes) > 0.6
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The metadata store of {{ $labels.cluster }} takes {{ $value | humanizePercentage }} of its quota."
          action: At 75% new topics and admin writes are refused. Delete unused topics, shorten retention, or raise metadata.quota.
      - alert: GemingaMetadataFull
        expr: max by (cluster) (geminga_metadata_full) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The metadata store of {{ $labels.cluster }} is full, and new topics and admin writes are refused."
          action: >-
            Run `geminga status` for the figures. Delete topics or namespaces, or raise metadata.quota and restart one node
            at a time. The region resumes by itself.
      - alert: GemingaMetadataMemberAwaited
        expr: max by (cluster) (geminga_metadata_members_awaited) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.cluster }} has fewer metadata members than it is configured with."
          action: "`geminga status` names the nodes that have not joined. Start them all, and stop no other until this clears."
      - alert: GemingaNamespaceLacksNodes
        expr: max by (cluster, role) (geminga_namespaces_lacking_nodes) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The policies of {{ $value }} namespaces of {{ $labels.cluster }} leave them short of a {{ $labels.role }}."
          action: "`geminga status` names them. Start the nodes that they may use, or change their isolation, affinity or persistence policy."
      - alert: GemingaIssuerWithoutAudience
        expr: max by (cluster) (geminga_tenant_issuers_without_audience) > 0
        labels: {severity: critical}
        annotations:
          summary: "The tokens of {{ $value }} tenants are refused in {{ $labels.cluster }}."
          action: "`geminga status` names them. Set each one's issuer again, with an audience beside jwksUrl."
      - alert: GemingaIssuerUnreachable
        expr: geminga_issuers_unreachable > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refuses tokens, because it cannot fetch their issuer's keys."
          action: "`geminga status` gives the URL and the cause. Mend the provider, the route to it, or the setting."
      - alert: GemingaListenerAddressShared
        expr: max by (cluster) (geminga_listener_shared_addresses) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Clients of a named listener cannot reach every broker of {{ $labels.cluster }}."
          action: "`geminga status` names it. Give each broker an address of its own, or set singleAddress for the listener."
      - alert: GemingaProducersRefused
        expr: max by (cluster) (geminga_refusing_producers) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A namespace or topic of {{ $labels.cluster }} refuses every producer."
          action: "`geminga status` names it. Lower remoteAcks or add a peer. If the topic is kept after a delete, consume it and delete it."
      - alert: GemingaUpgradeNotFinalized
        expr: max by (cluster) (geminga_node_max_version) > max by (cluster) (geminga_region_version)
        for: 7d
        labels: {severity: warning}
        annotations:
          summary: "The upgrade of {{ $labels.cluster }} has not been finalized for a week."
          action: >-
            Run `geminga upgrade status`, upgrade the nodes that it names, and run `geminga upgrade finalize`.
            Until then the region lacks the fixes and features that need the new version.
      - alert: GemingaCertificateExpiring
        expr: geminga_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.setting }} of {{ $labels.instance }} expires in {{ $value | humanizeDuration }}."
          action: Put a new certificate and key in place of the files. The node takes them up without a restart.
      - alert: GemingaTenantOutOfMemory
        expr: geminga_memory_share_limited_tenants{share=~"topics|log state|acks|metadata"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A tenant has used up its part of the memory for {{ $labels.share }} on {{ $labels.instance }}, and is refused or paused."
          action: >-
            `geminga status` names what is held up. Have it ack its oldest messages or delete what it does not
            need, add a node, or raise memoryBudget.
      - alert: GemingaFileDescriptorsLow
        expr: process_open_fds{job="geminga"} / process_max_fds > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its file descriptors."
          action: Look for a client that opens connections and keeps them, or raise the limit and restart the node.

  - name: geminga-storage
    rules:
      - alert: GemingaTooFewBookies
        expr: min by (cluster) (geminga_ledgers_writable) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Too few bookies of {{ $labels.cluster }} take writes, so producers are refused."
          action: Run `geminga status`. Start the bookies that are down, and make room on those that are full.
      - alert: GemingaBookieRefusesWrites
        expr: geminga_volume_writable == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The disk of {{ $labels.instance }} is full or has failed."
          action: >-
            Read the node's log. If it is full, add space, shorten retention or clear a backlog, and writing resumes.
            If a sync has failed, check the disk and restart the node.
      - alert: GemingaDiskFilling
        expr: predict_linear(geminga_volume_free_bytes[1h], 6 * 3600) < 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "At this rate the disk of {{ $labels.instance }} is full within 6 hours."
          action: >-
            Find what grows with `geminga ledgers usage`. A backlog, or a region that is behind, keeps ledgers from
            being deleted. Otherwise shorten retention or add space.
      - alert: GemingaEntriesEvicted
        expr: sum by (cluster) (increase(geminga_log_evicted_entries_total[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: "A disk of {{ $labels.cluster }} was nearly full, so topics with no subscription have lost their oldest messages."
          action: >-
            `geminga status` names a topic. Add space, and give the topics whose messages matter a subscription or a
            retention policy. A retention of 0 drops those of the others at once.
      - alert: GemingaDamageFound
        expr: increase(geminga_volume_damage_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has found damaged entries on its disk."
          action: >-
            They are fetched again if another bookie has them: confirm that with `geminga ledgers verify`.
            If it happens again, replace the disk and start the node with an empty folder, unless it has the only copies.
      - alert: GemingaEntriesLost
        expr: max by (cluster, topic) (geminga_ledger_lost_entries + geminga_ledger_loss_notices) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.topic }} has data of which {{ $labels.cluster }} has no sound copy."
          action: >-
            `geminga status` names the entries. Bring back any node or region that may hold them, and they are fetched.
            Otherwise `geminga ledgers give-up` passes over them, so that consumers and other regions go on.
      - alert: GemingaLedgersShortOfCopies
        expr: max by (cluster) (geminga_ledgers_degraded) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} ledgers of {{ $labels.cluster }} have a copy on a bookie that is gone."
          action: Start that bookie, or add one to take its place. Stop no other node until this clears.
      - alert: GemingaLedgersUnderReplicated
        expr: max by (cluster) (geminga_ledgers_under_replicated) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} ledgers of {{ $labels.cluster }} have fewer copies than are wanted."
          action: >-
            After a region has grown or a policy has risen, the copying may take this long. If the count does not fall, run
            `geminga status`, and add bookies or make room on them. Stop no node until this clears.
      - alert: GemingaRepairStuck
        expr: geminga_repair_unfinished_ledgers > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot repair {{ $value }} ledgers."
          action: The node's log says why. Most often its disk is full, or the bookie with the sound copy is down.
      - alert: GemingaSyncsSlow
        expr: histogram_quantile(0.99, rate(geminga_volume_commit_seconds_bucket[5m])) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "One sync in 100 on {{ $labels.instance }} takes {{ $value | humanizeDuration }} or more."
          action: Receipts wait for syncs. See what else uses the disk, and whether it is throttled or failing.

  - name: geminga-regions
    rules:
      - alert: GemingaLinkDown
        expr: min by (cluster, remote_cluster) (geminga_geo_link_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A broker of {{ $labels.cluster }} has no link to {{ $labels.remote_cluster }}."
          action: >-
            `geminga status` gives the cause, and the messages at risk. They are kept, and copied when the link
            returns. If the region is lost, follow docs/failover.md.
      - alert: GemingaUnplannedMove
        expr: time() - max by (namespace, from, to, stage, cause) (geminga_failover_last_move_timestamp_seconds{cause!="planned"}) < 3600
        labels: {severity: warning}
        annotations:
          summary: "The move of {{ $labels.namespace }} from {{ $labels.from }} to {{ $labels.to }} is {{ $labels.stage }} ({{ $labels.cause }})."
          action: >-
            `geminga status` gives the cause, and where the clients are. Once the region is sound, follow the way
            back in docs/failover.md.
      - alert: GemingaMoveStuck
        expr: max by (namespace) (geminga_failover_clients_waiting) > 0
        for: 45s
        labels: {severity: critical}
        annotations:
          summary: "The clients of {{ $labels.namespace }} wait for a move to end."
          action: >-
            Run the `geminga failover` command again to see what holds it up, or add `--undo`. The brokers call
            it off after two minutes.
      - alert: GemingaMajorityLost
        expr: max by (cluster, namespace) (geminga_failover_majority_lost) > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.cluster }} reaches no majority of the regions, which {{ $labels.namespace }} needs."
          action: >-
            Mend the links. If the other regions are gone, and not just cut off, run `geminga failover --force`
            in a survivor.
      - alert: GemingaHomeSilent
        expr: max by (namespace) (geminga_failover_home_silent) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The home of {{ $labels.namespace }} does not answer, and no standby has taken over."
          action: >-
            Start the home or a standby, or add a region to policy autoFailover. If its afterSeconds is long,
            `geminga failover --force` moves the namespace sooner.
      - alert: GemingaCannotFailOver
        expr: max by (namespace) (geminga_failover_unprotected) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "No region could take over {{ $labels.namespace }} from its home."
          action: >-
            `geminga status` says whether it lacks a standby or a third region to vote. Add one, take a retired
            one back, or remove policy autoFailover.
      - alert: GemingaReplicationBehind
        expr: max by (cluster, remote_cluster, namespace) (pulsar_replication_delay_in_seconds) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.remote_cluster }} is {{ $value | humanizeDuration }} behind {{ $labels.cluster }} in {{ $labels.namespace }}."
          action: >-
            Run `geminga status --topics`: WAITS FOR names the cause. If it names none, the link is slower than the
            producers, or policy replicatorDispatchRate holds it back.
      - alert: GemingaReplicationGap
        expr: max by (cluster, namespace) (geminga_replication_missing) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.cluster }} waits for entries of {{ $labels.namespace }} that no region within reach has."
          action: >-
            `geminga status --topics` says which region may have them. Bring it back or, if it is lost for good,
            give it up with `geminga retire`.
      - alert: GemingaEntriesSkipped
        expr: sum by (cluster, namespace) (increase(geminga_topic_skipped_total[30m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.cluster }} has passed over entries of {{ $labels.namespace }}, and will never get them."
          action: >-
            They expired or were evicted before they were copied, or their region was lost. `geminga status --topics`
            lists the topics. Raise the time to live or the backlog quota to outlast an outage.
      - alert: GemingaAcksBehind
        expr: >-
          max by (cluster, remote_cluster, namespace) (
            time() - geminga_subscription_acks_last_sync_timestamp_seconds and geminga_subscription_acks_synced == 0
          ) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.remote_cluster }} lacks {{ $value | humanizeDuration }} of the acks of {{ $labels.cluster }} in {{ $labels.namespace }}."
          action: >-
            Consumers that fail over now get those messages again. Mend the link, or read ackSync.waiting in the
            subscription's stats.
      - alert: GemingaBacklogOnlyHere
        expr: sum by (cluster, remote_cluster, namespace) (geminga_subscription_lost_backlog) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.remote_cluster }} has dropped messages that subscriptions of {{ $labels.namespace }} in {{ $labels.cluster }} have yet to ack."
          action: >-
            Consumers that fail over now miss them. Let the subscriptions catch up first, and see whether that region
            is short of disk or has a retention or a time to live of its own.

  - name: geminga-topics
    rules:
      - alert: GemingaSubscriptionStalled
        expr: >-
          pulsar_subscription_back_log_no_delayed > 0
          and pulsar_subscription_consumers_count > 0 and pulsar_subscription_msg_ack_rate == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Consumers of {{ or $labels.topic $labels.namespace }} in {{ $labels.cluster }} have a backlog and ack nothing."
          action: >-
            Read the topic's stats. A consumer with no availablePermits is stuck or slow, and one that is
            blockedConsumerOnUnackedMsgs must ack what it holds.
      - alert: GemingaBacklogNearQuota
        expr: pulsar_storage_backlog_size / pulsar_storage_backlog_quota_limit > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The backlog of {{ $labels.topic }} in {{ $labels.cluster }} is at {{ $value | humanizePercentage }} of its quota."
          action: >-
            At the quota, producers are held or messages dropped. Speed up the slowest subscription, delete it if
            nobody reads it, or raise the quota.
      - alert: GemingaBacklogEvicted
        expr: sum by (cluster, namespace) (increase(geminga_subscription_evicted_total[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A backlog quota has dropped unacked messages of {{ $labels.namespace }} in {{ $labels.cluster }}."
          action: Find the subscription by totalMsgEvicted in the topics' stats. Speed it up, or raise the quota.
      - alert: GemingaDuplicatesPossible
        expr: >-
          sum by (cluster, namespace) (increase(geminga_deduplication_inseparable_batches_total[30m])
          + increase(geminga_deduplication_names_forgotten_total[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Deduplication may have stored some messages of {{ $labels.namespace }} in {{ $labels.cluster }} twice."
          action: >-
            Have a producer that encrypts go on after the last id that it is told, or turn its batching off.
            Have producers with no name closed before their programs exit.
      - alert: GemingaCompactionFailing
        expr: sum by (cluster, namespace) (increase(pulsar_compaction_failed_count[30m])) > 2
        labels: {severity: warning}
        annotations:
          summary: "Compaction keeps failing in {{ $labels.namespace }} of {{ $labels.cluster }}, so its topics grow."
          action: The broker's log has the topic and the cause, under "compaction failed".
