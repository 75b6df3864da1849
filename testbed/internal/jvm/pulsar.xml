<?xml version="1.0" encoding="UTF-8"?>
<!-- Only says which jars make up a Pulsar server. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>geminga</groupId>
  <artifactId>pulsar-server</artifactId>
  <version>0</version>
  <packaging>pom</packaging>

  <!-- Without this, Maven would choose other versions of the libraries than those that Pulsar is released with. -->
  <dependencyManagement>
    <dependencies>
      <dependency>
        <groupId>org.apache.pulsar</groupId>
        <artifactId>pulsar</artifactId>
        <version>${jars.version}</version>
        <type>pom</type>
        <scope>import</scope>
      </dependency>
    </dependencies>
  </dependencyManagement>

  <dependencies>
    <dependency>
      <groupId>org.apache.pulsar</groupId>
      <artifactId>pulsar-broker</artifactId>
      <version>${jars.version}</version>
    </dependency>
  </dependencies>
</project>
