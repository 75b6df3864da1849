<?xml version="1.0" encoding="UTF-8"?>
<!-- Only says which jars the checks need. The conformance command picks the version, and compiles src itself. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>geminga</groupId>
  <artifactId>conformance</artifactId>
  <version>0</version>
  <packaging>pom</packaging>

  <dependencies>
    <dependency>
      <groupId>org.apache.pulsar</groupId>
      <artifactId>pulsar-client</artifactId>
      <version>${jars.version}</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId>
      <artifactId>slf4j-simple</artifactId>
      <version>2.0.17</version>
    </dependency>
    <!-- The client's encryption needs this, and does not declare it. -->
    <dependency>
      <groupId>com.github.ben-manes.caffeine</groupId>
      <artifactId>caffeine</artifactId>
      <version>3.2.3</version>
    </dependency>
  </dependencies>

  <profiles>
    <profile>
      <id>admin</id>
      <dependencies>
        <dependency>
          <groupId>org.apache.pulsar</groupId>
          <artifactId>pulsar-client-admin</artifactId>
          <version>${jars.version}</version>
        </dependency>
      </dependencies>
    </profile>
  </profiles>
</project>
